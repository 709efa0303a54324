"""The projections and gates that recurrent memories put around their primitive."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from nestling import ops
from nestling.errors import InputError
from nestling.memory.blocks import Linear, RMSNorm
from nestling.memory.state import State
from nestling.ops.backends import working_dtype

# Tokens over which the heads first forget: decay starts near 1.
SHORTEST_MEMORY = 64
LONGEST_MEMORY = 4096


def spread_over_heads(first: float, last: float, heads: int) -> list[float]:
    """A value for each head, evenly spaced on a log scale. A single head gets the `first`."""
    return [first * (last / first) ** (head / max(1, heads - 1)) for head in range(heads)]


def forgetting_rates(heads: int) -> list[float]:
    """Return the share of its state that each head initially forgets per token."""
    return spread_over_heads(1 / LONGEST_MEMORY, 1 / SHORTEST_MEMORY, heads)


def logit(p: float) -> float:
    """The inverse of the sigmoid."""
    return math.log(p / (1 - p))


def start_at(parameter: Tensor, values: float | Sequence[Any]) -> None:
    """Initialise a parameter, unless transformers has already loaded it. It protects only calls to `nn.init` itself."""
    if not getattr(parameter, "_is_hf_initialized", False):
        with torch.no_grad():
            parameter.copy_(torch.tensor(values))


def check_sizes(**sizes: int) -> None:
    """Refuse a size that is not a positive integer."""
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} must be a whole number, at least 1, not {size!r}")


class ConvProjection(nn.Module):
    """A linear map into heads, a short causal convolution and SiLU; with `normalise`, unit vectors."""

    elementwise = ("taps",)  # no map between features, for `optim.sort_parameters`

    def __init__(self, dim: int, heads: int, conv_size: int, normalise: bool, backend: str) -> None:
        super().__init__()
        check_sizes(conv_size=conv_size)
        self.normalise = normalise
        self.backend = backend
        self.linear = Linear(dim, dim)
        self.taps = nn.Parameter(torch.empty(conv_size, heads, dim // heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = len(self.taps) ** -0.5
        nn.init.uniform_(self.taps, -bound, bound)

    def initial_state(self, batch: int) -> Tensor:
        """[B,W-1,H,K]."""
        return self.taps.new_zeros(batch, len(self.taps) - 1, *self.taps.shape[1:], dtype=working_dtype(self.taps))

    def forward(self, x: Tensor, state: Tensor, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, Tensor]:
        """x [B,T,D] to [B,T,H,K], with the convolution's new state."""
        heads = self.linear(x).unflatten(-1, self.taps.shape[1:])
        return ops.short_conv(heads, self.taps, state, mask, reset, self.normalise, self.backend)


class Inputs(nn.ModuleDict):
    """A `ConvProjection` for each letter of `unit` and `plain`; those of `unit` give unit vectors."""

    def __init__(self, dim: int, heads: int, conv_size: int, backend: str, unit: str, plain: str = "") -> None:
        super().__init__({name: ConvProjection(dim, heads, conv_size, name in unit, backend) for name in unit + plain})

    def initial_state(self, batch: int) -> State:
        """The convolutions' part of a layer's state."""
        projections = cast(dict[str, ConvProjection], self)
        return State({f"conv_{name}": projection.initial_state(batch) for name, projection in projections.items()})

    def forward(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each projection [B,T,H,K] of x [B,T,D] by name, and the convolutions' new state."""
        values = {}
        convs = {}
        for name, projection in self.items():
            values[name], convs[f"conv_{name}"] = projection(x, state[f"conv_{name}"], mask, reset)
        return values, convs


class Gate(nn.Module):
    """One logit for each token and head, which starts close to `start` (a number, or one for each head)."""

    elementwise = ("weight",)

    def __init__(self, dim: int, heads: int, start: float | list[float]) -> None:
        super().__init__()
        self.start = start
        self.weight = nn.Parameter(torch.empty(heads, dim))
        self.bias = nn.Parameter(torch.empty(heads))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1 * self.weight.shape[1] ** -0.5)
        start_at(self.bias, self.start)

    def forward(self, x: Tensor) -> Tensor:
        """x [B,T,D] to [B,T,H]. The bias is added outside autocast, whose rounding would swallow small changes."""
        return nn.functional.linear(x, self.weight) + self.bias


class GatedOutput(nn.Module):
    """Normalises each head's reading, gates it by the token, and mixes the heads."""

    def __init__(self, dim: int, heads: int, backend: str) -> None:
        super().__init__()
        self.gate = Linear(dim, dim)
        self.norm = RMSNorm(dim // heads, backend)
        self.out = Linear(dim, dim)

    def forward(self, reading: Tensor, x: Tensor) -> Tensor:
        """A reading [B,T,H,V] and the layer's input [B,T,D] to [B,T,D]."""
        return self.out(self.norm(reading, self.gate(x).view(reading.shape)).flatten(2))
