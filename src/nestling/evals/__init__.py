"""Judging a model beside its controls, and designs against each other."""

from nestling.evals.babilong import babilong
from nestling.evals.comparison import Comparison, compare
from nestling.evals.harness import run_tasks
from nestling.evals.haystack import Score
from nestling.evals.needles import NEEDLE_TASKS, needles
from nestling.evals.stream import StreamScore, plot_stream, stream_perplexity

__all__ = [
    "NEEDLE_TASKS",
    "Comparison",
    "Score",
    "StreamScore",
    "babilong",
    "compare",
    "needles",
    "plot_stream",
    "run_tasks",
    "stream_perplexity",
]
