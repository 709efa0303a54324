"""The interface of every sequence layer."""

import math
from abc import ABC, abstractmethod
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor, nn

from nestling.errors import InputError
from nestling.memory.state import State
from nestling.ops.checks import check_flags


class Memory(nn.Module, ABC):
    """A causal layer whose state goes in and comes out. Subclasses write `initial_state` and `mix`."""

    bounded: ClassVar[bool] = True
    """Whether the state has a fixed size."""

    stable: bool = True
    """Whether the state stays finite on any finite stream."""

    chunk_settings: ClassVar[tuple[str, ...]] = ()
    """The attributes that follow from the option `chunk_size`. A chunk schedule changes them during training."""

    revision: ClassVar[int] = 0
    """It rises when a release changes how a new layer starts, so that sweeps do not reuse the earlier layer's runs."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.dim = dim
        self.heads = heads
        self.head_dim = self.head_size(dim, heads)

    @staticmethod
    def head_size(dim: int, heads: int) -> int:
        """The width of one head."""
        if dim < 1 or heads < 1 or dim % heads:
            raise InputError(f"dim ({dim}) must be a positive multiple of heads ({heads})")
        return dim // heads

    @abstractmethod
    def initial_state(self, batch: int) -> State:
        """The state of `batch` rows that have read nothing."""

    @abstractmethod
    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        """`forward` after its checks: there is at least one token, padding is zero, and only real tokens reset."""

    def forward(
        self, x: Tensor, state: State | None = None, mask: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Read x [B,T,D] and return the outputs [B,T,D] with the new state.

        `mask` [B,T] is true at real tokens, and `reset` [B,T] at the first token of a document.
        """
        x, state, mask, reset = self.prepare(x, state, mask, reset)
        return self.mix(x, state, mask, reset) if x.shape[1] else (x, state)

    def prepare(
        self, x: Tensor, state: State | None, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State, Tensor | None, Tensor | None]:
        """Check a call's arguments and bring them into the form that `mix` takes."""
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ValueError(f"x must be [B,T,{self.dim}], not {list(x.shape)}")
        check_flags(x, mask, reset)
        if state is None:
            state = self.initial_state(x.shape[0])
        for name, tensor in state.items():
            if tensor.shape[0] != x.shape[0]:
                raise ValueError(f"x has {x.shape[0]} rows, but the state's {name!r} has {tensor.shape[0]}")
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)
            reset = None if reset is None else reset & mask
        return x, state, mask, reset

    def start_decay(self, forgetting: float) -> bool:
        """Make a new layer forget about this share of its state at each token. Returns whether it has a decay to set.

        This covers any part named `decay` whose bias is the logit of what is kept. Other layers override it.
        """
        gates = [part for name, part in self.named_modules() if name.split(".")[-1] == "decay"]
        biases = [gate.bias for gate in gates if getattr(gate, "bias", None) is not None]
        for bias in biases:
            nn.init.constant_(bias, math.log(1 / forgetting - 1))
        return bool(biases)

    def state_zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros on this layer's device: float32, or float64 in a float64 layer."""
        floating_buffers = (buffer for buffer in self.buffers() if buffer.is_floating_point())
        weight = next(chain(self.parameters(), floating_buffers), torch.empty(0))
        return weight.new_zeros(shape, dtype=dtype or torch.promote_types(weight.dtype, torch.float32))
