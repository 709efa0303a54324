"""Judging a model on long texts, beside its controls."""

from nestling.evals.babilong import babilong
from nestling.evals.haystack import Score
from nestling.evals.needles import NEEDLE_TASKS, needles
from nestling.evals.stream import StreamScore, plot_stream, stream_perplexity

__all__ = ["NEEDLE_TASKS", "Score", "StreamScore", "babilong", "needles", "plot_stream", "stream_perplexity"]
