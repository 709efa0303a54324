"""A pretrained layer's attention, limited to the first few tokens (the sinks) and a window of recent ones.

Rows are padded on the right only, and `count` [B] says how many tokens of each are real; None means all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.memory import State
from nestling.memory.attention import AttentionState
from nestling.memory.rotary import rotary_angles, rotate
from nestling.ops.backends import working_dtype

_CHANNEL_GROUP = 8  # Fused attention wants head sizes in multiples of this.


class Reach(NamedTuple):
    """What a token sees: itself and the `window - 1` tokens before it, and the sinks. No window means everything."""

    window: int | None
    sinks: int

    def initial_state(self, batch: int, heads: int, head_dim: int, like: Tensor) -> AttentionState:
        """Rotated `keys` and `values` [B,H,S,K] with the newest last, the same of the sinks, and `length` [B]."""
        slots = dict.fromkeys(("keys", "values"), self.window - 1 if self.window else 0)
        if self.sinks:
            slots |= dict.fromkeys(("sink_keys", "sink_values"), self.sinks)
        dtype = working_dtype(like)
        tensors = {name: like.new_zeros(batch, heads, size, head_dim, dtype=dtype) for name, size in slots.items()}
        return AttentionState(tensors, length=like.new_zeros(batch, dtype=torch.long))


@dataclass(frozen=True)
class _Block:
    queries: slice
    slots: slice
    bias: Tensor  # [B,1,G*t,S]: 0 where a query sees a slot


class WindowPass:
    """One call's positions and masks, which all layers of the same reach share."""

    def __init__(self, reach: Reach, rotary: Any, length: Tensor, count: Tensor | None, x: Tensor, groups: int) -> None:
        self.reach, self.length, self.count, self.groups = reach, length, count, groups
        tokens, longest = x.shape[1], int(length.max())
        position = length[:, None] + torch.arange(tokens, device=x.device)
        self.new_length = length + (tokens if count is None else count)
        self.slots = reach.window - 1 if reach.window else int(self.new_length.max())
        self.past = min(longest, reach.window - 1) if reach.window else longest
        self.fills_sinks = int(length.min()) < reach.sinks
        self.sees_sinks = bool(reach.window and reach.sinks and longest + tokens > reach.window)
        self.turn = self._turn(rotary, position, working_dtype(x))
        if reach.window and self.sees_sinks:
            # To the sinks, a token stands no further off than the cache is long: a distance met in pretraining.
            self.sink_turn = self._turn(rotary, position.clamp(max=reach.sinks + reach.window - 1), working_dtype(x))
        size = 64 if reach.window and reach.window <= 512 else 256  # A block also pays for its masked corners.
        self.blocks = [self._block(position, start, min(start + size, tokens), x) for start in range(0, tokens, size)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, state: State) -> tuple[Tensor, State]:
        """Unrotated q [B,T,H*G,K], and k and v [B,T,H,K], give the outputs [B,T,H*G*K] and the new state."""
        dtype, head_dim = v.dtype, v.shape[3]
        queries = self._by_group(rotate(q, *self.turn))
        new = {"keys": rotate(k, *self.turn).transpose(1, 2), "values": v.transpose(1, 2).to(state["values"].dtype)}
        joined = {name: torch.cat([state[name], tensor], 2) for name, tensor in new.items()}
        keys, values = (joined[name][:, :, state[name].shape[2] - self.past :] for name in new)
        state = type(state)(state, length=self.new_length)
        for name, tensor in new.items():
            state[name] = last_slots(joined[name], self.slots, q.shape[1], self.count, axis=2)
            if self.fills_sinks:
                state[f"sink_{name}"] = self._with_sinks(state[f"sink_{name}"], tensor)
        if self.sees_sinks:
            queries, keys, values, sink_keys, sink_values = self._widen_for_sinks(q, queries, keys, values, state)
        outputs = []
        for block in self.blocks:
            k, v = keys[:, :, block.slots], values[:, :, block.slots]
            if self.sees_sinks:
                k, v = torch.cat([sink_keys, k], 2), torch.cat([sink_values, v], 2)
            # The heads that share keys go in as one long run of queries, which is faster than repeating the keys.
            grouped = queries[:, :, :, block.queries].flatten(2, 3).to(dtype)
            y = F.scaled_dot_product_attention(grouped, k.to(dtype), v.to(dtype), block.bias.to(dtype), scale=scale)
            outputs.append(y[..., :head_dim].unflatten(2, (self.groups, -1)).permute(0, 3, 1, 2, 4))
        return torch.cat(outputs, 1).flatten(2), state

    def _turn(self, rotary: Any, position: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines [B,T,1,K/2]. While all tokens are in view they round as the pretrained model's do."""
        speeds = rotary.original_inv_freq.float()
        angle = (position[..., None].float() * speeds).to(dtype)
        if self.reach.window:
            far = position[..., None] >= self.reach.window + self.reach.sinks
            angle = torch.where(far, rotary_angles(position, speeds.tolist(), dtype), angle)
        angle = angle[:, :, None]
        return angle.cos() * rotary.attention_scaling, angle.sin() * rotary.attention_scaling

    def _block(self, position: Tensor, start: int, stop: int, x: Tensor) -> _Block:
        window, position = self.reach.window, position[:, start:stop, None]
        first = max(0, self.past + start - window + 1) if window else 0
        own = self.past + torch.arange(start, stop, device=x.device)[:, None]
        age = own - torch.arange(first, self.past + stop, device=x.device)
        visible = (age >= 0) & (age <= (position.clamp(max=window - 1) if window else position))
        if window and self.sees_sinks:  # A sink counts as one once it has left the window.
            visible = torch.cat([torch.arange(self.reach.sinks, device=x.device) <= position - window, visible], 2)
        bias = torch.where(visible, 0.0, -torch.inf).to(x.dtype).repeat(1, self.groups, 1)[:, None]
        return _Block(slice(start, stop), slice(first, self.past + stop), bias)

    def _by_group(self, q: Tensor) -> Tensor:
        """[B,T,H*G,K] to [B,H,G,T,K]."""
        return q.unflatten(2, (-1, self.groups)).permute(0, 2, 3, 1, 4)

    def _with_sinks(self, sinks: Tensor, new: Tensor) -> Tensor:
        """Put those of the `new` tokens [B,H,T,K] that open a document into `sinks` [B,H,S,K]."""
        slot = torch.arange(self.reach.sinks, device=new.device)
        arriving = (slot >= self.length[:, None]) & (slot < self.new_length[:, None])
        column = (slot - self.length[:, None]).clamp(0, new.shape[2] - 1)
        return torch.where(arriving[:, None, :, None], new.take_along_dim(column[:, None, :, None], 2), sinks)

    def _widen_for_sinks(
        self, q: Tensor, queries: Tensor, keys: Tensor, values: Tensor, state: State
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The sinks' scores need other queries than the window's, yet one softmax spans both.

        So each score rides in an extra channel of the query, which only that sink's one-hot key picks up.
        """
        sinks, head_dim = self.reach.sinks, q.shape[3]
        extra = sinks + -(head_dim + sinks) % _CHANNEL_GROUP
        scores = self._by_group(rotate(q, *self.sink_turn)) @ state["sink_keys"][:, :, None].mT
        queries = torch.cat([queries, F.pad(scores.to(queries.dtype), (0, extra - sinks))], 4)
        keys, values, sink_values = (F.pad(tensor, (0, extra)) for tensor in (keys, values, state["sink_values"]))
        one_hot = F.pad(torch.eye(sinks, extra, dtype=keys.dtype, device=keys.device), (head_dim, 0))
        return queries, keys, values, one_hot.expand_as(sink_values), sink_values


def last_slots(joined: Tensor, slots: int, tokens: int, count: Tensor | None, axis: int = 1) -> Tensor:
    """The `slots` entries along `axis` that end at each row's last real token, of a past followed by `tokens` new."""
    start = joined.shape[axis] - slots
    if count is None and start >= 0:
        return joined.narrow(axis, start, slots).clone(memory_format=torch.contiguous_format)
    ends = start if count is None else start - tokens + count[:, None]
    index = (ends + torch.arange(slots, device=joined.device)[None]).clamp(min=0)
    shape = [len(index), *[1] * (joined.ndim - 1)]
    shape[axis] = slots
    return joined.take_along_dim(index.view(shape), axis)
