"""Curricula: how far apart a fact and its question may be, as training goes on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nestling.errors import check_choice

CURRICULA = ("none", "uniform", "ramp", "gated")
RAMP_SHARE = 0.8  # of the steps, after which a ramp has reached the largest gap
GATE_ACCURACY = 0.6
GATE_MEMORY = 0.98


@dataclass
class Curriculum:
    """Draws one gap for each step, from 0 to a cap. `cap` and `accuracy` are all that it carries.

    "none" always takes the `largest`, and "uniform" has it as its cap. Under "ramp" the cap rises steadily. Under
    "gated" it rises at the same pace, but only while the running accuracy is high enough.
    """

    kind: str
    largest: int
    steps: int
    cap: float = 0.0
    accuracy: float = 0.0

    def __post_init__(self) -> None:
        check_choice("curriculum", self.kind, CURRICULA)

    def limit(self, step: int) -> int:
        """The largest gap that `step`, counted from 0, may draw."""
        if self.kind == "ramp":
            return min(self.largest, max(1, int(self.largest * (step + 1) / (RAMP_SHARE * self.steps))))
        return int(self.cap) if self.kind == "gated" else self.largest

    def draw(self, step: int, random: np.random.Generator) -> int:
        """The gap of `step`."""
        return self.largest if self.kind == "none" else int(random.integers(self.limit(step) + 1))

    def observe(self, accuracy: float) -> None:
        """Update the running accuracy with that of one step, and raise the cap if it is high enough."""
        self.accuracy = GATE_MEMORY * self.accuracy + (1 - GATE_MEMORY) * accuracy
        if self.accuracy >= GATE_ACCURACY:
            self.cap = min(self.largest, self.cap + self.largest / (RAMP_SHARE * self.steps))


class LengthRange(NamedTuple):
    """The lengths that are drawn when a `share` of the run is over."""

    share: float
    shortest: int
    longest: int


def draw_length(ranges: Sequence[LengthRange], share: float, random: np.random.Generator) -> int:
    """A length, evenly on a log scale. From each of `ranges` to the next, both ends move geometrically."""
    shares, *ends = zip(*ranges, strict=True)
    low, high = (np.interp(share, shares, np.log(lengths)) for lengths in ends)
    return round(math.exp(random.uniform(low, high)))
