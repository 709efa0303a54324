"""The baselines: softmax attention with rotary positions, over a whole document or over a sliding window."""

import math
from collections.abc import Iterator
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestling.errors import InputError
from nestling.memory.base import Memory
from nestling.memory.blocks import Linear
from nestling.memory.parts import check_sizes
from nestling.memory.registry import register
from nestling.memory.rotary import rotate_at
from nestling.memory.state import State
from nestling.ops.backends import check_backend
from nestling.ops.flags import is_free_to_read
from nestling.ops.window_attention import WindowMask, has_native_kernel, window_attention

_QUERY_BLOCK = 256  # queries that share one mask


class AttentionState(State):
    """Rotated `keys` and `values` [B,H,S,K], and `length` [B], the real tokens read of the current document.

    The newest token is in the last slot. Slots before the document's start are zero.
    """

    def join(self, *others: Self) -> Self:
        slots = max(state["keys"].shape[2] for state in (self, *others))
        return State.join(*(state._widen(slots) for state in (self, *others)))

    def _widen(self, slots: int) -> Self:
        padding = (0, 0, slots - self["keys"].shape[2], 0)
        return type(self)(self, keys=F.pad(self["keys"], padding), values=F.pad(self["values"], padding))


@register("attention")
class Attention(Memory):
    """Causal attention over the whole document. Its state grows with every token.

    It runs on PyTorch's fused attention under every `backend` but "reference", which is a token loop. On a CPU, a
    window has a faster kernel of its own.

    Args:
        persistent: learned tokens that every query sees (T19). They have no position, so half of each head's channels
            are left unrotated, and their keys use only those.
    """

    bounded = False
    elementwise = ("persistent",)

    def __init__(self, dim: int, heads: int, backend: str = "auto", persistent: int = 0) -> None:
        super().__init__(dim, heads)
        self.backend = backend if check_backend(backend) in ("reference", "torch") else "auto"
        self.window: int | None = None
        self.qkv = Linear(dim, 3 * dim)
        self.out = Linear(dim, dim)
        if type(persistent) is not int or persistent < 0:
            raise InputError(f"persistent must be a whole number from 0, not {persistent!r}")
        self.persistent = nn.Parameter(torch.empty(persistent, dim)) if persistent else None
        self.rotated_pairs = self.head_dim // (4 if persistent else 2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.persistent is not None:
            nn.init.normal_(self.persistent)

    def initial_state(self, batch: int) -> AttentionState:
        keys, values = (self.state_zeros(batch, self.heads, self.window or 0, self.head_dim) for _ in range(2))
        return AttentionState(keys=keys, values=values, length=self.state_zeros(batch, dtype=torch.long))

    def mix(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        if self.backend == "reference":
            return self._token_loop(x, state, mask, reset)
        if mask is None:
            return self._mix_prefix(x, state, None, reset)
        # With the real tokens moved to the front, causality alone hides the padding.
        order = torch.argsort((~mask).byte(), dim=1, stable=True)
        reset = None if reset is None else reset.gather(1, order)
        y, state = self._mix_prefix(x.take_along_dim(order[..., None], 1), state, mask.sum(1), reset)
        return y.take_along_dim(order.argsort(1)[..., None], 1), state

    def _mix_prefix(self, x: Tensor, state: State, count: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        """`mix` for rows whose first `count` [B] tokens are real; None means all."""
        position = _positions(state["length"], reset, x.shape[1])
        q, k, v = self._project(x, position)
        # Only a row of nothing but padding keeps the oldest slot of a window.
        expired = int(self.window is not None and count is None)
        keys = torch.cat([state["keys"][:, :, expired:], k], 2)
        values = torch.cat([state["values"][:, :, expired:], v.to(k.dtype)], 2)

        persistent_kv = self._persistent_slots(len(x))
        if self.window and reset is None and persistent_kv is None and has_native_kernel(q, self.backend):
            visible = WindowMask(state["length"], x.shape[1], keys.shape[2] - x.shape[1], self.window, sinks=0)
            y = window_attention(q.transpose(1, 2), keys, values, None, visible, self.head_dim**-0.5, v.dtype)
            y = y.transpose(1, 2)
        elif (reset is None and keys.shape[2] == k.shape[2]) or _is_one_document(position):
            y = _attend(q.to(v.dtype), k.to(v.dtype), v, None, self.window, persistent_kv)
        else:
            y = _attend(q.to(v.dtype), keys.to(v.dtype), values.to(v.dtype), position, self.window, persistent_kv)

        if count is None and reset is None:
            slots = self.window or keys.shape[2]
            keys = keys[:, :, -slots:].contiguous()
            values = values[:, :, -slots:].contiguous()
            state = AttentionState(keys=keys, values=values, length=position[:, -1] + 1)
        else:
            lengths = torch.cat([state["length"][:, None], position + 1], 1)  # after 0, 1, ... T tokens
            count = torch.full_like(state["length"], x.shape[1]) if count is None else count
            length = lengths.gather(1, count[:, None])[:, 0]
            state = self._keep_document(keys, values, keys.shape[2] - x.shape[1] + count, length)
        return self.out(y.transpose(1, 2).flatten(2)), state

    def _project(self, x: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, in at least float32, and values: each [B,H,T,K]."""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, self.head_dim)).unbind(2)
        q, k = rotate_at(position, self.rotated_pairs, q, k)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def _persistent_slots(self, batch: int) -> tuple[Tensor, Tensor] | None:
        """The persistent tokens' keys and values [B,H,P,K]."""
        if self.persistent is None:
            return None
        _, k, v = self.qkv(self.persistent).view(-1, 3, self.heads, self.head_dim).permute(1, 2, 0, 3)
        k = F.pad(k[..., 2 * self.rotated_pairs :], (2 * self.rotated_pairs, 0))
        return k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)

    def _keep_document(self, keys: Tensor, values: Tensor, end: Tensor, length: Tensor) -> AttentionState:
        """The state made of each row's `length` [B] slots before `end` [B], as far as the window reaches."""
        slots = self.window or int(length.max())
        age = torch.arange(slots, 0, -1, device=keys.device)
        index = (end[:, None] - age).clamp(min=0)[:, None, :, None].expand(-1, self.heads, -1, self.head_dim)
        stale = (age > length[:, None])[:, None, :, None]
        keys, values = (tensor.gather(2, index).masked_fill(stale, 0) for tensor in (keys, values))
        return AttentionState(keys=keys, values=values, length=length)

    def _token_loop(self, x: Tensor, state: State, mask: Tensor | None, reset: Tensor | None) -> tuple[Tensor, State]:
        """The oracle: one row and one token at a time."""
        outputs = []
        rows = []
        for b in range(x.shape[0]):
            row = state.select([b])
            for t in range(x.shape[1]):
                if reset is not None and reset[b, t]:
                    row = self.initial_state(1)
                y, advanced = self._step(x[b, t].view(1, 1, -1), row)
                outputs.append(y)
                row = advanced if mask is None or mask[b, t] else row
            rows.append(row)
        return torch.cat(outputs).view(x.shape), rows[0].join(*rows[1:])

    def _step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """softmax(q K^T / sqrt(K)) V for one token x [1,1,D]."""
        q, k, v = self._project(x, state["length"][:, None])
        length = state["length"] + 1
        seen = min(int(length), self.window or int(length))
        keys = torch.cat([state["keys"], k], 2)[:, :, -seen:]
        values = torch.cat([state["values"], v.to(k.dtype)], 2)[:, :, -seen:]
        state = AttentionState(keys=keys, values=values, length=length)._widen(self.window or seen)
        persistent_kv = self._persistent_slots(1)
        if persistent_kv:
            keys = torch.cat([persistent_kv[0], keys], 2)
            values = torch.cat([persistent_kv[1], values], 2)
        y = (q @ keys.mT / math.sqrt(self.head_dim)).softmax(-1) @ values
        return self.out(y.to(v.dtype).view(1, 1, -1)), state


@register("window_attention")
class WindowAttention(Attention):
    """Causal attention over the last `window` real tokens, the token itself included. Its state has a fixed size."""

    bounded = True

    def __init__(self, dim: int, heads: int, window: int = 512, backend: str = "auto", persistent: int = 0) -> None:
        super().__init__(dim, heads, backend, persistent)
        check_sizes(window=window)
        self.window = window


def _positions(length: Tensor, reset: Tensor | None, tokens: int) -> Tensor:
    """Each token's place [B,T] in its document, when `length` [B] tokens came before the call."""
    time = torch.arange(tokens, device=length.device)
    start = -length[:, None]
    return time - (start if reset is None else torch.where(reset, time, start).cummax(1).values)


def _is_one_document(position: Tensor) -> bool:
    """Whether every row starts at its first token and never again, if that is free to find out."""
    if not is_free_to_read(position):
        return False
    return bool(((position[:, 0] == 0) & (position[:, -1] == position.shape[1] - 1)).all())


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor | None,
    window: int | None,
    persistent_kv: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Queries [B,H,T,K], which belong to the last T slots, attend to the slots of their own document and window.

    With no `position` [B,T], the T slots are one whole document. Every query also sees `persistent_kv`.
    """
    tokens = q.shape[2]
    if position is None:
        if persistent_kv is None and (window is None or tokens <= window):
            return F.scaled_dot_product_attention(q, keys, values, is_causal=True)
        position = torch.arange(tokens, device=q.device)[None]
    lookback = position if window is None else position.clamp(max=window - 1)
    spans = zip(_spans(keys, tokens, window), _spans(values, tokens, window), strict=True)
    outputs = []
    for queries, limit, (k, v) in zip(q.split(_QUERY_BLOCK, 2), lookback.split(_QUERY_BLOCK, 1), spans, strict=True):
        slot = torch.arange(k.shape[2], device=q.device)
        own = slot[-queries.shape[2] :, None]
        visible = (slot <= own) & (slot >= own - limit[:, None, :, None])  # [B,1,T,S]
        if persistent_kv is not None:
            k = torch.cat([persistent_kv[0], k], 2)
            v = torch.cat([persistent_kv[1], v], 2)
            visible = F.pad(visible, (persistent_kv[0].shape[2], 0), value=True)
        outputs.append(F.scaled_dot_product_attention(queries, k, v, attn_mask=visible))
    return torch.cat(outputs, 2)


def _spans(slots: Tensor, tokens: int, window: int | None) -> Iterator[Tensor]:
    """For each block of queries, the part of `slots` [B,H,S,K] that it can reach. It ends at the block's last token."""
    past = slots.shape[2] - tokens
    if window is None or tokens <= _QUERY_BLOCK:
        for start in range(0, tokens, _QUERY_BLOCK):
            yield slots[:, :, : past + start + _QUERY_BLOCK]
        return
    # The gradient of a slice is as large as the whole tensor, so slicing here would make the backward pass quadratic.
    span, new = slots.split([past, tokens], 2)
    for block in new.split(_QUERY_BLOCK, 2):
        span = torch.cat([span[:, :, max(0, span.shape[2] - window + 1) :], block], 2)
        yield span
