"""Softmax attention over a window of recent tokens and a few sinks, with several heads of queries to each of keys."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.ops.backends import resolve_backend
from nestling.ops.native.attention import native_window_attention
from nestling.ops.native.pointwise import fits_vectors

_CHANNEL_GROUP = 8  # Fused attention wants head sizes in multiples of this.


class Sinks(NamedTuple):
    """The `queries` [B,T,H*G,K] as the sinks see them, and the sinks' `keys` and `values` [B,H,N,K]."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class _Block(NamedTuple):
    queries: slice
    slots: slice
    visible: Tensor  # [B,t,S]


@dataclass(frozen=True)
class WindowMask:
    """Which slots each of a call's `tokens` sees. Their own slots follow `past` others.

    A row has read `lengths` [B] tokens before, which may be fewer than `past`. A token sees itself and the `window - 1`
    before it, and those of the first `sinks` that have left that window.
    """

    lengths: Tensor
    tokens: int
    past: int
    window: int | None
    sinks: int

    @cached_property
    def blocks(self) -> list[_Block]:
        size = 64 if self.window and self.window <= 512 else 256  # A block also pays for its masked corners.
        return [self._block(start, min(start + size, self.tokens)) for start in range(0, self.tokens, size)]

    def _block(self, start: int, stop: int) -> _Block:
        device = self.lengths.device
        column = torch.arange(start, stop, device=device)[:, None]
        position = self.lengths[:, None, None] + column
        first = max(0, self.past + start - self.window + 1) if self.window else 0
        age = self.past + column - torch.arange(first, self.past + stop, device=device)
        oldest = position.clamp(max=self.window - 1) if self.window else position
        visible = (age >= 0) & (age <= oldest)
        if self.window and self.sinks:
            visible = torch.cat([torch.arange(self.sinks, device=device) <= position - self.window, visible], 2)
        return _Block(slice(start, stop), slice(first, self.past + stop), visible)


def window_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Sinks | None,
    mask: WindowMask,
    scale: float,
    dtype: torch.dtype,
    backend: str = "auto",
    past_is_constant: bool = False,
) -> Tensor:
    """The outputs [B,T,H*G,K] in `dtype`, of rotated queries q [B,T,H*G,K] on `keys` and `values` [B,H,past+T,K].

    With `past_is_constant`, the gradients of the past slots may be wrong, which saves time.
    """
    if has_native_kernel(q, backend):
        options = (float(mask.window or 0), scale, float(mask.past if past_is_constant else 0))
        out, _ = native_window_attention(q, keys, values, *(sinks or (None, None, None)), mask.lengths, *options)
        return out.to(dtype)
    return _fused_attention(q, keys, values, sinks, mask, scale, dtype)


def has_native_kernel(q: Tensor, backend: str) -> bool:
    """Whether `window_attention` runs on the C++ kernel for such queries."""
    return resolve_backend(backend, q.device, q.dtype) == "native" and fits_vectors(q)


def _fused_attention(
    q: Tensor, keys: Tensor, values: Tensor, sinks: Sinks | None, mask: WindowMask, scale: float, dtype: torch.dtype
) -> Tensor:
    head_dim = q.shape[3]
    groups = q.shape[2] // keys.shape[1]
    queries = _by_group(q, groups)
    if sinks:
        queries, keys, values, sinks = _widen_for_sinks(queries, keys, values, sinks)
    outputs = []
    for block in mask.blocks:
        k = keys[:, :, block.slots]
        v = values[:, :, block.slots]
        if sinks:
            k = torch.cat([sinks.keys, k], 2)
            v = torch.cat([sinks.values, v], 2)
        # The heads that share keys go in as one long run of queries, which is faster than repeating the keys.
        grouped = queries[:, :, :, block.queries].flatten(2, 3)
        visible = block.visible.repeat(1, groups, 1)[:, None]
        y = F.scaled_dot_product_attention(grouped.to(dtype), k.to(dtype), v.to(dtype), visible, scale=scale)
        outputs.append(y[..., :head_dim].unflatten(2, (groups, -1)).permute(0, 3, 1, 2, 4))
    return torch.cat(outputs, 1).flatten(2, 3)


def _by_group(q: Tensor, groups: int) -> Tensor:
    """[B,T,H*G,K] to [B,H,G,T,K]."""
    return q.unflatten(2, (-1, groups)).permute(0, 2, 3, 1, 4)


def _widen_for_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, sinks: Sinks
) -> tuple[Tensor, Tensor, Tensor, Sinks]:
    """The sinks' scores need other queries than the window's, yet one softmax spans both.

    So each score rides in an extra channel of the query, which only that sink's one-hot key picks up.
    """
    count, head_dim = sinks.keys.shape[2:]
    extra = count + -(head_dim + count) % _CHANNEL_GROUP
    scores = _by_group(sinks.queries, queries.shape[2]) @ sinks.keys[:, :, None].mT
    queries = torch.cat([queries, F.pad(scores.to(queries.dtype), (0, extra - count))], 4)
    sink_values = F.pad(sinks.values, (0, extra))
    one_hot = F.pad(torch.eye(count, extra, dtype=keys.dtype, device=keys.device), (head_dim, 0))
    widened = sinks._replace(keys=one_hot.expand_as(sink_values), values=sink_values)
    return queries, F.pad(keys, (0, extra)), F.pad(values, (0, extra)), widened
