"""Titans' three ways of joining its memory to attention: as context, as a gate and as a layer (T21-T31)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.memory.attention import WindowAttention
from nestling.memory.base import Memory
from nestling.memory.blocks import Linear, RMSNorm
from nestling.memory.parts import check_sizes
from nestling.memory.registry import register
from nestling.memory.state import State
from nestling.memory.titans import Titans
from nestling.ops import deep_rule
from nestling.ops.backends import no_autocast, working_dtype
from nestling.ops.flags import Grid, by_row, count_since_reset, filled, is_free_to_read


class Wiring(Memory):
    """A `Titans` memory, and attention that always sees `persistent` learned tokens. `options` go to the memory."""

    options_from = Titans
    revision = Titans.revision
    slots_per_token = 1

    def __init__(
        self, dim: int, heads: int, window: int = 512, persistent: int = 4, backend: str = "auto", **options: Any
    ) -> None:
        super().__init__(dim, heads)
        check_sizes(window=window)
        self.window = window
        self.memory = Titans(dim, heads, backend=backend, **options)
        self.attention = WindowAttention(dim, heads, self.slots_per_token * window, backend, persistent)
        self.backend = self.memory.backend
        self.stable = self.memory.stable
        self._add_parts(backend)

    def _add_parts(self, backend: str) -> None:
        raise NotImplementedError

    def initial_state(self, batch: int) -> State:
        return State.of_parts(memory=self.memory.initial_state(batch), attention=self.attention.initial_state(batch))


@register("mal")
class MemoryAsLayer(Wiring):
    """The memory, and then sliding-window attention over its result (T29-T31), each beside a residual."""

    def _add_parts(self, backend: str) -> None:
        self.norm = RMSNorm(self.dim, backend)

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        recalled, memory = self.memory(x, state.part("memory"), mask, reset)
        attended, attention = self.attention(self.norm(x + recalled), state.part("attention"), mask, reset)
        return recalled + attended, State.of_parts(memory=memory, attention=attention)


@register("mag")
class MemoryAsGate(Wiring):
    """Sliding-window attention, gated by the memory that runs beside it (T26-T28)."""

    def _add_parts(self, backend: str) -> None:
        self.attention_norm = RMSNorm(self.dim, backend)
        self.memory_norm = RMSNorm(self.dim, backend)
        self.out = Linear(self.dim, self.dim)

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        recalled, memory = self.memory(x, state.part("memory"), mask, reset)
        attended, attention = self.attention(x, state.part("attention"), mask, reset)
        return self._gated(self.attention_norm(attended), recalled), State.of_parts(memory=memory, attention=attention)

    def _gated(self, attended: Tensor, recalled: Tensor) -> Tensor:
        return self.out(attended * self.memory_norm(recalled).sigmoid())


@register("mac")
class MemoryAsContext(MemoryAsGate):
    """Attention within segments of `window` tokens, over them and over what the memory recalls for them (T21-T25).

    Each token's recollection, from the memory as the segment found it, stands just before that token, so the causal
    mask hides later tokens' too. Attention's result is written to the memory, and gated by what that then reads.
    """

    slots_per_token = 2

    def _add_parts(self, backend: str) -> None:
        super()._add_parts(backend)
        self.query = Linear(self.dim, self.dim)
        self.context = Linear(self.dim, self.dim)
        self.context_norm = RMSNorm(self.head_dim, backend)

    def initial_state(self, batch: int) -> State:
        state = super().initial_state(batch)
        return State(state, found=torch.zeros_like(state["memory.change"]))

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        # Resets decide the number of segments, which no graph can hold.
        run = self._mix_segments if reset is None else torch.compiler.disable(self._mix_segments)
        return run(x, state, mask, reset)

    def _mix_segments(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        has_resets = reset is not None
        mask, reset = filled(x, mask, reset)
        memory = state.part("memory")
        attention = state.part("attention")
        found = state["found"]
        clocks = (count_since_reset(mask, reset, attention["length"][:, None] // 2) - 1) % self.window
        grid = Grid.deal(mask, clocks, self.window, has_resets or is_free_to_read(x))
        outputs = []
        for tokens, real, resets, clock in zip(*map(grid.split, (x, mask, reset, clocks)), strict=True):
            opens = real[:, 0] & (clock[:, 0] == 0)
            found = by_row(opens, by_row(resets[:, 0], 0.0, memory["change"]), found)
            interleaved = torch.stack([self._recall(tokens, found).to(tokens.dtype), tokens], 2).flatten(1, 2)
            restart = F.pad(opens[:, None], (0, 2 * grid.size - 1))
            attended, attention = self.attention(interleaved, attention, real.repeat_interleave(2, 1), restart)
            attended = self.attention_norm(attended[:, 1::2].contiguous())
            recalled, memory = self.memory(attended, memory, real, resets if has_resets else None)
            outputs.append(self._gated(attended, recalled))
        return grid.join(outputs), State(State.of_parts(memory=memory, attention=attention), found=found)

    def _recall(self, x: Tensor, change: Tensor) -> Tensor:
        """(T21): what the memory holds for x [B,T,D], as tokens."""
        q = self.query(x).unflatten(2, (self.heads, self.head_dim)).transpose(1, 2)
        with no_autocast(x):
            reading = self.memory.recall(deep_rule.unit(q.to(working_dtype(q))), change)
        return self.context(self.context_norm(reading.transpose(1, 2).contiguous()).flatten(2).to(q.dtype))
