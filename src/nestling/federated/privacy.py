"""Differential privacy at a site: Flower clips each update and adds the noise, and this file sizes that noise."""

import math
from dataclasses import dataclass

import numpy as np
from flwr.clientapp.mod import LocalDpMod
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from nestling.errors import InputError


@dataclass(frozen=True)
class Privacy:
    """All of a site's updates together are (`epsilon`, `delta`)-private, for any change of its data.

    Gaussian releases compose exactly: each has a strength of sensitivity over noise, and their squares add up
    (Dong, Roth and Su, 2022).
    """

    epsilon: float
    delta: float = 1e-5
    clip: float = 1.0

    def __post_init__(self) -> None:
        if not (0.001 <= self.epsilon <= 1e6 and 1e-12 <= self.delta <= 0.1 and 0 < self.clip < math.inf):
            raise InputError("--epsilon must be from 0.001 to 1e6, --delta from 1e-12 to 0.1, and --clip above 0")

    @property
    def budget(self) -> float:
        """The squared strength that all releases may have together."""
        return brentq(lambda strength: _delta(self.epsilon, strength) - self.delta, 1e-6, 1e4) ** 2

    def epsilon_of(self, spent: float) -> float:
        """The epsilon, at this delta, of releases whose squared strengths add up to `spent`."""
        if not spent or _delta(0.0, spent**0.5) <= self.delta:
            return 0.0
        return brentq(lambda epsilon: _delta(epsilon, spent**0.5) - self.delta, 0, 2 * spent + 100 * spent**0.5)

    def mod(self, spending: float) -> LocalDpMod:
        """Flower's mod for one release of this squared strength. Its noise comes from numpy's global generator."""
        np.random.seed()  # From the system's entropy, whatever was seeded before.
        # Flower's formula for the noise holds only below an epsilon of 1, so it gets the one that gives our noise.
        nominal = math.sqrt(2 * math.log(1.25 / self.delta) * spending)
        return LocalDpMod(self.clip, 2 * self.clip, nominal, self.delta)


def _delta(epsilon: float, strength: float) -> float:
    """Of the Gaussian mechanism (Balle and Wang, 2018)."""
    middle = -epsilon / strength
    return float(ndtr(middle + strength / 2) - math.exp(epsilon + log_ndtr(middle - strength / 2)))
