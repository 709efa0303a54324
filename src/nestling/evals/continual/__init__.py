"""Learning classes or languages one after another, beside the usual baselines."""

from nestling.evals.continual.classes import ClassResults, class_incremental
from nestling.evals.continual.translation import TranslationResults, continual_translation

__all__ = ["ClassResults", "TranslationResults", "class_incremental", "continual_translation"]
