"""95% intervals and two-sided tests, from scipy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats

__all__ = [
    "fisher_p",
    "gap_interval",
    "mean_interval",
    "permutation_p",
    "rate_interval",
    "ratio_interval",
    "t_interval",
]

Interval = tuple[float, float]


def rate_interval(successes: int, trials: int) -> Interval:
    """Wilson's interval of a rate."""
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """The percentile bootstrap interval of a mean, the same on every call. One value gives none."""
    if len(values) < 2:
        return None
    if min(values) == max(values):
        return values[0], values[0]
    return _bootstrap((values,), np.mean)


def t_interval(values: Sequence[float]) -> Interval | None:
    """Student's interval of a mean, for so few seeds that a bootstrap would be too narrow. One value gives none."""
    if len(values) < 2:
        return None
    half = float(scipy.stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1)) / len(values) ** 0.5
    return float(np.mean(values)) - half, float(np.mean(values)) + half


def ratio_interval(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The percentile bootstrap interval of the ratio of two paired samples' means."""
    return _bootstrap((first, second), lambda one, other, axis: np.mean(one, axis) / np.mean(other, axis), paired=True)


def resampled_interval(values: np.ndarray, test_to_train: float) -> Interval:
    """Student's interval of a mean over `values` [splits,repeats], from splits of the same rows.

    Such splits are not independent. Their part of the variance is widened as in Nadeau and Bengio (2003).
    """
    splits, repeats = values.shape
    of_means = values.mean(1).var(ddof=1)
    of_splits = max(0.0, of_means - values.var(1, ddof=1).mean() / repeats)
    half = float(scipy.stats.t.ppf(0.975, splits - 1) * np.sqrt(of_means / splits + test_to_train * of_splits))
    return float(values.mean()) - half, float(values.mean()) + half


def gap_interval(first: Sequence[float], second: Sequence[float]) -> Interval | None:
    """The percentile bootstrap interval of the gap between two independent samples' means."""
    if min(len(first), len(second)) < 2:
        return None
    return _bootstrap((first, second), _gap)


def permutation_p(first: Sequence[float], second: Sequence[float]) -> float | None:
    """How often 20,000 shuffles, or all of them if they are fewer, give as wide a gap between the means."""
    if min(len(first), len(second)) < 2:
        return None
    result = scipy.stats.permutation_test(
        (first, second),
        lambda one, other, axis: abs(_gap(one, other, axis)),
        vectorized=True,
        n_resamples=20_000,
        alternative="greater",
        rng=np.random.default_rng(0),
    )
    return float(result.pvalue)


def fisher_p(first: Sequence[float], second: Sequence[float]) -> float:
    """Fisher's exact test of two samples of 0 and 1."""
    return float(scipy.stats.fisher_exact([[round(sum(x)), len(x) - round(sum(x))] for x in (first, second)]).pvalue)


def _bootstrap(samples: tuple[Sequence[float], ...], statistic: Callable[..., Any], paired: bool = False) -> Interval:
    result = scipy.stats.bootstrap(
        samples,
        statistic,
        paired=paired,
        n_resamples=10_000,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def _gap(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.mean(first, axis) - np.mean(second, axis)
