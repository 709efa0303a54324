"""Titans' neural memory (T11-T15)."""

from nestling import ops
from nestling.memory.deep import DeepMemory
from nestling.memory.parts import Inputs
from nestling.memory.registry import register


@register("titans")
class Titans(DeepMemory):
    """An MLP for each head, trained on the sequence by gradient descent with momentum and forgetting.

    Args:
        hidden: the MLP's hidden width; twice the head size by default.
        max_rate: the largest inner step. The default is `1 / chunk_size`: a chunk's errors are all taken at its
            start, so with larger steps a repeated key overshoots.
        chunk_size, read: see `ops.DeepRule`.
        conv_size: the window of the convolutions on q, k and v.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int | None = None,
        chunk_size: int = 16,
        momentum: bool = True,
        read: str = "token",
        max_rate: float | None = None,
        conv_size: int = 4,
        backend: str = "auto",
    ) -> None:
        size = self.head_size(dim, heads)
        rule = ops.DeepRule(chunk_size, read=read, max_rate=1 / max(1, chunk_size) if max_rate is None else max_rate)
        inputs = Inputs(dim, heads, conv_size, backend, unit="qk", plain="v")
        super().__init__(dim, heads, inputs, rule, 2 * size if hidden is None else hidden, 0.5, momentum, backend)
