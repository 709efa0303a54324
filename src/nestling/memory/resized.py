"""A memory of one width inside a model of another."""

from typing import Any

from torch import Tensor

from nestling.memory.base import Memory
from nestling.memory.blocks import Linear
from nestling.memory.registry import create
from nestling.memory.state import State


class Resized(Memory):
    """Linear maps into and out of `inner`, so that the size of its state does not follow from the model's width."""

    def __init__(self, dim: int, inner: Memory) -> None:
        super().__init__(dim, heads=1)
        self.enter = Linear(dim, inner.dim)
        self.inner = inner
        self.leave = Linear(inner.dim, dim)
        self.bounded = inner.bounded  # type: ignore[misc]
        self.stable = inner.stable
        self.backend = getattr(inner, "backend", "torch")

    def initial_state(self, batch: int) -> State:
        return self.inner.initial_state(batch)

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        y, state = self.inner.mix(self.enter(x), state, mask, reset)
        return self.leave(y), state

    def start_decay(self, forgetting: float) -> bool:
        return self.inner.start_decay(forgetting)


def create_sized(name: str, dim: int, size: int | None, heads: int, options: dict[str, Any]) -> Memory:
    """A registered memory for a model of width `dim`. With a `size`, the memory itself has that width."""
    created = create(name, size or dim, heads, **options)
    return Resized(dim, created) if size else created
