"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    """Something set up and ready to be measured.

    Attributes:
        run: does the work once and returns what it computed, gradients included.
        tokens, operations: the tokens and floating-point operations of one run, where those make sense.
        facts: what a reader needs beside the figure, such as the batch size.
        error: measures the relative error against an oracle. It is never timed.
    """

    run: Callable[[], Tensors]
    tokens: int | None = None
    operations: int | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    error: Callable[[], float] | None = None


@dataclass(frozen=True)
class Contender:
    """One way of doing a suite's job.

    Attributes:
        build: makes the workload for a length.
        versus: the contenders that it is compared with; the best of them counts.
        note: where it computes something different from the others.
        package: the optional package that it needs.
    """

    name: str
    build: Callable[[int], Workload]
    versus: tuple[str, ...] = ()
    note: str | None = None
    package: str | None = None

    def prepare(self, length: int, threads: int) -> Workload:
        """Build with the same weights and inputs every time."""
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        return self.build(length)


@dataclass(frozen=True)
class Suite:
    """Contenders to be measured together, with default settings. No `threads` means torch's current number."""

    name: str
    description: str
    contenders: tuple[Contender, ...]
    lengths: tuple[int, ...]
    threads: tuple[int, ...] = ()
    repeats: int = 7
    measure: Literal["seconds", "peak_bytes"] = "seconds"
    length_means: str = "length"
    needs_gpu: bool = False
