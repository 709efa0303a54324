"""Training designs on equal terms, and comparing them on held-out text."""

from nestling.evals.comparison.plan import Plan
from nestling.evals.comparison.run import compare
from nestling.evals.comparison.summary import Comparison, Contrast, Row

__all__ = ["Comparison", "Contrast", "Plan", "Row", "compare"]
