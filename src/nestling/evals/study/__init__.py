"""Answering questions about documents, by studying them and by the usual other ways."""

from nestling.evals.study.results import StudyResults
from nestling.evals.study.running import study_exam

__all__ = ["StudyResults", "study_exam"]
