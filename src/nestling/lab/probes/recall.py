"""The recall tasks of "Anatomy of Associative Recall" (Boesch and Wee, 2026), and Zoology's MQAR."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from nestling.lab.probes.base import Probe, ProbeBatch, Random, check_range, shuffled_ranges, unscored

FIRST_KEY = 5
MASK = 63
LONGEST = 1 << 16
_FILLERS = 6


@dataclass(frozen=True)
class TableTask(Probe):
    """A table of `pairs` keys and values, and `queries` of its keys, each before a MASK.

    Key i stands in slot i, so a model could answer by slot. With `shuffled`, each example has its own order.
    """

    pairs: int = 4
    queries: int = 1
    shuffled: bool = False
    masked = True

    def __post_init__(self) -> None:
        check_range("pairs", self.pairs, 1, MASK - FIRST_KEY - 2, "keys and values share 58 ids")
        check_range("queries", self.queries, 1, self.pairs, "each key is asked once")

    def floors(self) -> dict[str, float]:
        pairs = self.pairs
        values = MASK - FIRST_KEY - self.pairs
        if pairs == 1:  # Answering with a value from the table then solves the task.
            return {"value marginal": 1 / values}
        return {
            "value marginal": 1 / values,
            "table": 1 / pairs,
            "no binding": 1 / pairs + (pairs - 1) / (pairs * values),
            "commonest value": _largest_count(pairs, values) / pairs,
        }

    def tests(self, random: Random, count: int) -> dict[str, ProbeBatch]:
        """In "rebound" each slot shows the next one's value while the targets stay, so a real reader fails."""
        examples = self.sample(random, count)
        inputs = examples.inputs.copy()
        values = slice(1, 2 * self.pairs, 2)
        inputs[:, values] = np.roll(inputs[:, values], -1, 1)
        return {"accuracy": examples, "rebound": ProbeBatch(inputs, examples.targets)}

    def _values(self, random: Random, *shape: int) -> np.ndarray:
        return random.integers(FIRST_KEY + self.pairs, MASK, shape)

    def _fill(self, random: Random, inputs: np.ndarray, table_at: int, queries_at: int) -> ProbeBatch:
        count = len(inputs)
        rows = np.arange(len(inputs))[:, None]
        order = shuffled_ranges(random, count, self.pairs) if self.shuffled else np.arange(self.pairs)
        table = inputs[:, table_at : table_at + 2 * self.pairs]
        table[:, ::2] = FIRST_KEY + order
        table[:, 1::2] = self._values(random, count, self.pairs)
        slots = 2 * shuffled_ranges(random, count, self.pairs)[:, : self.queries]
        end = queries_at + 2 * self.queries
        targets = unscored(inputs)
        inputs[:, queries_at:end:2] = table[rows, slots]
        inputs[:, queries_at + 1 : end : 2] = MASK
        targets[:, queries_at + 1 : end : 2] = table[rows, slots + 1]
        return ProbeBatch(inputs, targets)


@dataclass(frozen=True)
class MQAR(TableTask):
    """The table, the queries, and six fillers."""

    pairs: int = 32

    @property
    def shape(self) -> tuple[int, int]:
        return MASK + 1, 2 * (self.pairs + self.queries) + _FILLERS

    @property
    def budget(self) -> dict[str, Any]:
        steps = 3000 if self.pairs <= 8 else 4000 if self.pairs <= 16 else 6000
        return {"width": 32, "layers": 1, "steps": steps, "batch_size": 256}

    def sample(self, random: Random, count: int, gap: int | None = None) -> ProbeBatch:
        return self._fill(random, random.integers(FIRST_KEY, MASK, (count, self.shape[1])), 0, 2 * self.pairs)


@dataclass(frozen=True)
class Haystack(TableTask):
    """A prefix, the table, a gap of distractors and the queries, in `length` tokens."""

    length: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("length", self.length, 2 * (self.pairs + self.queries), LONGEST, "the table and queries must fit")

    @property
    def shape(self) -> tuple[int, int]:
        return MASK + 1, self.length

    @property
    def budget(self) -> dict[str, Any]:
        return {"width": 32, "layers": 2, "steps": 3000, "batch_size": 256}

    @property
    def largest_gap(self) -> int:
        return self.length - 2 * (self.pairs + self.queries)

    def sample(self, random: Random, count: int, gap: int | None = None) -> ProbeBatch:
        gap = self.largest_gap if gap is None else gap
        queries_at = self.length - 2 * self.queries
        examples = self._fill(random, self._values(random, count, self.length), self.largest_gap - gap, queries_at)
        self._fill_gap(random, examples, queries_at - gap, gap // 2)
        return examples

    def _fill_gap(self, random: Random, examples: ProbeBatch, start: int, pairs: int) -> None:
        """Distractors are there already."""


@dataclass(frozen=True)
class Collision(Haystack):
    """A haystack whose gap binds the table's keys to other values. The first binding is the answer."""

    queries: int = 4

    def _fill_gap(self, random: Random, examples: ProbeBatch, start: int, pairs: int) -> None:
        keys = FIRST_KEY + random.integers(self.pairs, size=(len(examples.inputs), pairs))
        examples.inputs[:, start : start + 2 * pairs : 2] = keys


@dataclass(frozen=True)
class Overwrite(Collision):
    """A collision in which the last binding is the answer."""

    def tests(self, random: Random, count: int) -> dict[str, ProbeBatch]:
        return Probe.tests(self, random, count)

    def _fill_gap(self, random: Random, examples: ProbeBatch, start: int, pairs: int) -> None:
        super()._fill_gap(random, examples, start, pairs)
        inputs, targets = examples
        first = self.length - 2 * self.queries
        for at in range(start, start + 2 * pairs, 2):
            rebinds = inputs[:, first::2] == inputs[:, at, None]
            targets[:, first + 1 :: 2] = np.where(rebinds, inputs[:, at + 1, None], targets[:, first + 1 :: 2])


@dataclass(frozen=True)
class Zoology(Probe):
    """Zoology's MQAR (Arora et al., 2023): distinct keys and values, and every key asked once, mostly soon."""

    pairs: int = 4
    length: int = 64
    vocabulary: int = 8192
    causal = True

    def __post_init__(self) -> None:
        check_range("vocabulary", self.vocabulary, 8, LONGEST)
        check_range("pairs", self.pairs, 1, (self.vocabulary - 1) // 4)
        check_range("length", self.length, 4 * self.pairs, self.vocabulary - 1, "each pair is shown and then asked")

    @property
    def shape(self) -> tuple[int, int]:
        return self.vocabulary, self.length

    @property
    def budget(self) -> dict[str, Any]:
        size = 512 if self.length <= 128 else 256 if self.length <= 256 else 128
        training = {"steps": 64 * 100_000 // size, "batch_size": size, "examples": 100_000, "weight_decay": 0.1}
        return {"width": 64, "layers": 2, "stop_at": 0.99} | training

    def floors(self) -> dict[str, float]:
        marginal = {"value marginal": 1 / (self.vocabulary - self.vocabulary // 2)}
        return marginal if self.pairs == 1 else marginal | {"table": 1 / self.pairs}

    def sample(self, random: Random, count: int, gap: int | None = None) -> ProbeBatch:
        half = self.vocabulary // 2
        table = 2 * self.pairs
        keys, values = (
            low + np.stack([random.choice(high - low, self.pairs, replace=False) for _ in range(count)])
            for low, high in ((1, half), (half, self.vocabulary))
        )
        # Gumbel's trick draws places without replacement, with weights j^(0.01 - 1).
        weights = -0.99 * np.log(np.arange(1, (self.length - table) // 2 + 1))
        places = table + 2 * (-weights - random.gumbel(size=(count, len(weights)))).argsort(1)[:, : self.pairs]
        inputs = np.zeros((count, self.length), np.int64)
        rows = np.arange(count)[:, None]
        targets = unscored(inputs)
        inputs[:, :table:2] = keys
        inputs[:, 1:table:2] = values
        inputs[rows, places] = keys
        targets[rows, places] = values
        return ProbeBatch(inputs, targets)


def _largest_count(draws: int, values: int) -> float:
    """How often the commonest of some uniform draws comes, on average: the sum of P(largest > c) over c."""

    def at_most(largest: int) -> float:
        ways = polynomial.polypow([1 / math.factorial(count) for count in range(largest + 1)], values, None)
        return ways[draws] * (math.factorial(draws) / values**draws) if len(ways) > draws else 0.0

    return float(sum(1 - at_most(largest) for largest in range(draws)))
