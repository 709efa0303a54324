"""Answering questions about documents, by studying them and by the usual other ways."""

from nestling.evals.study.running import StudyResults, study_exam

__all__ = ["StudyResults", "study_exam"]
