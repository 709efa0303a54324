"""The layer that Titans, Hope, TTT and Omega share."""

import torch
from torch import Tensor, nn

from nestling import ops
from nestling.errors import InputError
from nestling.memory.base import Memory
from nestling.memory.parts import Gate, GatedOutput, Inputs, check_sizes, forgetting_rates, logit
from nestling.memory.state import State
from nestling.ops import deep_rule
from nestling.ops.backends import check_backend, no_autocast
from nestling.ops.deep import rule_backend
from nestling.ops.deep_rule import Tokens

KEEP_ALL = 40.0  # The logit of a decay that is exactly 1, even in float64.


class DeepMemory(Memory):
    """Projections and gates around `ops.deep_memory`.

    `inputs` gives "q", and either "k" and "v" or one "x" for both. `rate` is the inner step size that training starts
    from, as a share of the rule's largest: one for all heads, or one for each. Without `decay` nothing is forgotten.
    Each token makes `writes` writes.
    """

    chunk_settings = ("rule",)
    revision = 1

    def __init__(
        self,
        dim: int,
        heads: int,
        inputs: Inputs,
        rule: ops.DeepRule,
        hidden: int,
        rate: float | list[float],
        momentum: bool,
        backend: str,
        decay: bool = True,
        writes: int = 1,
    ) -> None:
        super().__init__(dim, heads)
        check_sizes(hidden=hidden)
        if not decay and "decay" in rule.adaptive:
            raise InputError('decay=False cannot go with "decay" in adaptive')
        if not momentum and "undamped" in rule.printed:
            raise InputError('printed "undamped" needs momentum=True')
        self.inputs = inputs
        self.rule = rule
        self.backend = rule_backend(rule, check_backend(backend))
        self.stable = not rule.printed
        self.rate = Gate(dim, heads * writes, list(map(logit, rate)) if isinstance(rate, list) else logit(rate))
        self.decay = Gate(dim, heads, [-logit(forgetting) for forgetting in forgetting_rates(heads)]) if decay else None
        self.momentum = Gate(dim, heads, 0.0) if momentum else None
        self.w_in = nn.Parameter(torch.empty(heads, rule.memories, self.head_dim, hidden))
        self.w_out = nn.Parameter(torch.empty(heads, rule.memories, hidden, self.head_dim))
        has_readout = "rate" in rule.adaptive or "decay" in rule.adaptive
        self.readout = nn.Parameter(torch.empty(heads, 2, self.head_dim)) if has_readout else None
        self.output = GatedOutput(dim, heads, backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A unit key's hidden vector starts a little shorter than one, where SiLU is nearly linear and no write is
        # clipped. Larger hidden units share a positive mean, so that all keys look alike and recall is slow to train.
        hidden = self.w_in.shape[3]
        nn.init.normal_(self.w_in, std=(2 / hidden) ** 0.5)
        nn.init.normal_(self.w_out, std=0.5 * (hidden * self.head_dim) ** -0.5)
        if self.readout is not None:
            nn.init.normal_(self.readout, std=0.1)

    @property
    def weights(self) -> ops.DeepWeights:
        """The meta-learned weights that every sequence starts from."""
        return ops.DeepWeights(self.w_in, self.w_out, self.readout)

    def initial_state(self, batch: int) -> State:
        empty = deep_rule.empty_state(batch, self.weights, self.momentum is not None)
        return joined_state(self.inputs.initial_state(batch), empty)

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        y, _, state = self._learn(x, state, mask, reset)
        return y, state

    def with_surprise(
        self, x: Tensor, state: State | None = None, mask: Tensor | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor, State]:
        """As calling the layer, with each token's surprise [B,T,H] in between: the inner loss (T12), halved."""
        return self._learn(*self.prepare(x, state, mask, reset))

    def read(self, x: Tensor, state: State | None = None, mask: Tensor | None = None) -> Tensor:
        """Query the memory with x [B,T,D] and write nothing (T15). The convolution goes on from `state`."""
        x, state, mask, _ = self.prepare(x, state, mask, None)
        q = self.inputs["q"](x, state["conv_q"], mask, None)[0].transpose(1, 2)
        with no_autocast(x):
            reading = self.recall(q, state["change"])
        return self.output(reading.transpose(1, 2), x)

    def recall(self, q: Tensor, change: Tensor) -> Tensor:
        """What the main memory holds at q [B,H,T,K], after a state's `change`."""
        w_in, w_out = deep_rule.changed(self.weights, change)
        if "q" in self.rule.adaptive:
            index = 1 + self.rule.adaptive.index("q")
            q = deep_rule.unit(deep_rule.mlp(q, w_in[:, :, index], w_out[:, :, index]))
        return deep_rule.mlp(q, w_in[:, :, 0], w_out[:, :, 0])

    def _learn(
        self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, Tensor, State]:
        inputs, convs = self.inputs(x, state, mask, reset)
        k, v = (inputs["x"], inputs["x"]) if "x" in inputs else (inputs["k"], inputs["v"])
        reading, surprise, after = self._run(Tokens(inputs["q"], k, v, *self._gates(x)), state, mask, reset)
        return self.output(reading, x), surprise, joined_state(convs, after)

    def _gates(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rate = self.rate(x)
        decay = rate.new_full((*x.shape[:2], self.heads), KEEP_ALL) if self.decay is None else self.decay(x)
        return rate, decay, None if self.momentum is None else self.momentum(x)

    def _run(
        self, tokens: Tokens, state: State, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, Tensor, ops.DeepState]:
        clock = state["clock"] % self.rule.period  # A chunk schedule may have shortened the period since.
        before = ops.DeepState(state["change"], state["anchor"], state.get("velocity"), clock)
        return ops.deep_memory(*tokens, self.weights, self.rule, before, mask, reset, self.backend)


def joined_state(others: dict[str, Tensor], deep: ops.DeepState) -> State:
    return State({**others, **{name: tensor for name, tensor in deep._asdict().items() if tensor is not None}})
