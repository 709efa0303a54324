"""Gated DeltaNet's block, as Qwen3-Next has it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestling import ops
from nestling.memory.base import Memory
from nestling.memory.parts import Gate, GatedOutput, Inputs, forgetting_rates
from nestling.memory.registry import register
from nestling.memory.state import State
from nestling.ops.backends import check_backend


@register("gated_delta")
class GatedDelta(Memory):
    """A matrix for each head, decayed and then corrected by the delta rule at every token.

    Args:
        conv_size: the window of the convolutions on q, k and v.
    """

    def __init__(self, dim: int, heads: int, conv_size: int = 4, backend: str = "auto") -> None:
        super().__init__(dim, heads)
        self.backend = check_backend(backend)
        self.inputs = Inputs(dim, heads, conv_size, backend, unit="qk", plain="v")
        self.rate = Gate(dim, heads, 0.0)
        self.decay = Gate(dim, heads, [math.log(math.expm1(rate)) for rate in forgetting_rates(heads)])
        self.log_decay_scale = nn.Parameter(torch.empty(heads))
        self.output = GatedOutput(dim, heads, backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_decay_scale)

    def initial_state(self, batch: int) -> State:
        matrix = self.state_zeros(batch, self.heads, self.head_dim, self.head_dim)
        return State(self.inputs.initial_state(batch), matrix=matrix)

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        inputs, convs = self.inputs(x, state, mask, reset)
        q, k, v = inputs["q"] * self.head_dim**-0.5, inputs["k"], inputs["v"]
        g = self.log_decay_scale.to(v.dtype).exp() * F.logsigmoid(-self.decay(x).to(v.dtype))  # -A softplus
        beta = self.rate(x).sigmoid()
        reading, matrix = ops.gated_delta_rule(q, k, v, g, beta, state["matrix"], mask, reset, self.backend)
        return self.output(reading, x), State(convs, matrix=matrix)
