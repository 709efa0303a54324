"""Hope's self-modifying layer (83-96)."""

from collections.abc import Sequence

from nestling import ops
from nestling.errors import InputError
from nestling.memory.deep import DeepMemory
from nestling.memory.parts import Inputs, spread_over_heads
from nestling.memory.registry import register


@register("hope")
class Hope(DeepMemory):
    """Titans whose keys, values, rate and decay come from memories too, all trained by DGD on targets of their own.

    Args:
        hidden: each MLP's hidden width; the head size by default.
        momentum: add momentum to the inner optimiser.
        decay: let the memories forget.
        adaptive: which of q, k, v, rate and decay come from memories. By default all but q.
        shared_input: feed the key's and the value's memory one projection of the token, as (83) does. By default each
            has its own, whose convolution lets a key come from another token than its value.
        chunk_size, projection_chunk_size, erase, self_target, read, max_rate, loss, huber_limit, printed: see
            `ops.DeepRule`.
        conv_size: the window of the convolutions.
        start_rates: the inner steps of the first and the last head when training starts, as shares of `max_rate`.
            At 0.5, a new layer's gradients explode over thousands of tokens.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        hidden: int | None = None,
        chunk_size: int = 16,
        projection_chunk_size: int | None = None,
        adaptive: Sequence[str] | None = None,
        momentum: bool = False,
        erase: bool = True,
        self_target: bool = True,
        shared_input: bool = False,
        read: str = "token",
        max_rate: float = 1.0,
        conv_size: int = 4,
        backend: str = "auto",
        decay: bool = True,
        loss: str = "l2",
        huber_limit: float = 0.1,
        printed: Sequence[str] = (),
        start_rates: Sequence[float] = (0.2, 0.2),
    ) -> None:
        size = self.head_size(dim, heads)
        if (
            not isinstance(start_rates, list | tuple)
            or len(start_rates) != 2
            or not all(0 < x < 1 for x in start_rates)
        ):
            raise InputError(f"start_rates must be two numbers between 0 and 1, not {start_rates!r}")
        if adaptive is None:
            adaptive = ("k", "v", "rate", "decay") if decay else ("k", "v", "rate")
        rule = ops.DeepRule(
            chunk_size=chunk_size,
            erase=erase,
            self_target=self_target,
            read=read,
            adaptive=tuple(adaptive),
            projection_chunk_size=projection_chunk_size,
            max_rate=max_rate,
            loss=loss,
            huber_limit=huber_limit,
            printed=tuple(printed),
        )
        inputs = Inputs(dim, heads, conv_size, backend, unit="qx" if shared_input else "qkv")
        hidden = size if hidden is None else hidden
        rates = spread_over_heads(start_rates[0], start_rates[1], heads)
        super().__init__(dim, heads, inputs, rule, hidden, rate=rates, momentum=momentum, backend=backend, decay=decay)
