"""A model's layers outside its stream, for teaching it and for asking it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nestling import ops
from nestling.memory import State
from nestling.models.graft import GraftForCausalLM
from nestling.models.graft.layer import layer_reach, run_layer
from nestling.models.levels import Place, Tap
from nestling.models.packing import PackedAttention, Packing, Tokens
from nestling.models.streaming import StreamingModel
from nestling.ops.backends import working_dtype

_CACHED_ROWS = 128
_GOLDEN_STRIDE = 40503  # 2^16 over the golden ratio, whose multiples spread evenly
_NARROWEST_QUICKENED = 256  # A narrower model spends its time on other things than products.


def dithered(matrix: Tensor) -> Tensor:
    """A matrix in bfloat16. Each column rounds at its own threshold.

    Pretrained weights are often exact in bfloat16, so rounding to the nearest would drop a small change to them.
    """
    if matrix.dtype != torch.float32:
        return matrix.bfloat16()
    thresholds = (torch.arange(matrix.shape[1], device=matrix.device) * _GOLDEN_STRIDE % 2**16).int()
    halves = torch.empty_like(matrix, dtype=torch.int16)
    for rows, half in zip(matrix.split(_CACHED_ROWS), halves.split(_CACHED_ROWS), strict=True):
        half.copy_((rows.view(torch.int32) + thresholds).bitwise_right_shift_(16))
    return halves.view(torch.bfloat16)


class Stack:
    """Rows start empty and are padded on the right. No level learns, and a graft's attention sees the whole row."""

    def __init__(self, model: StreamingModel) -> None:
        self.model = model.variant(window=None, levels=()) if isinstance(model, GraftForCausalLM) else model
        self.depth, self.device = model.config.num_hidden_layers, model.device
        # Attention alone can do without padding: a recurrent memory needs its rows.
        self.packs = isinstance(self.model, GraftForCausalLM) and self.model.paths is None

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def matrix(self, place: Place) -> nn.Linear:
        return self.model._adapted_matrix(place)

    def pad(self, rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """The ids [B,T], and which of them are real."""
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=-1)
        return ids.clamp(min=0).to(self.device), (ids >= 0).to(self.device)

    def embed(self, ids: Tensor) -> Tensor:
        x = self.model.get_input_embeddings()(ids)
        return x.to(working_dtype(x))

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head.weight).float()

    @contextmanager
    def quickened(self, precision: str = "auto") -> Iterator[None]:
        """Within the block, products are bfloat16 if so asked, or under "auto" if that is faster here."""
        is_faster = ops.fast_bfloat16(self.device) and self.model.config.hidden_size >= _NARROWEST_QUICKENED
        is_half = is_faster if precision == "auto" else precision == "bfloat16"
        # Autocast alone would convert a frozen matrix again for every product.
        backbone = self.model.backbone.modules() if is_half and isinstance(self.model, GraftForCausalLM) else ()
        originals = {x.weight: x.weight.data for x in backbone if type(x) is nn.Linear and not x.weight.requires_grad}
        try:
            for weight, original in originals.items():
                weight.data = dithered(original)
            with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if is_half else nullcontext():
                yield
        finally:
            for weight, original in originals.items():
                weight.data = original

    def empty(self, batch: int) -> list[State]:
        return self.model._initial_states(batch)

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        states: list[State],
        first: int = 0,
        mask: Tensor | None = None,
        taps: Mapping[Place, Tap] | None = None,
    ) -> tuple[Tensor, list[State]]:
        """One layer for each state, from `first` on. The `mask` matters only to the states that come back."""
        return self.model._run_layers(first, x, ids, states, mask, None, taps or {}) if states else (x, states)

    def pack(self, rows: Sequence[Tokens]) -> Packing:
        return Packing.of(rows, self.device, self.packs)

    def run_packed(self, x: Tensor, packing: Packing, layers: range, taps: Mapping[Place, Tap] | None = None) -> Tensor:
        """Some `layers` on tokens x [N,D]. `tapped` gives what the taps saw in that same order."""
        if not self.packs:
            states = self.empty(len(packing.grid))[layers.start : layers.stop]
            return packing.packed(
                self.run(packing.padded(x), packing.ids[packing.grid], states, layers.start, None, taps)[0]
            )
        model: Any = self.model
        backbone, x, attentions = model.backbone.model, x[None], dict[int | None, Any]()
        for index in layers:
            if (window := layer_reach(layer := backbone.layers[index], model.config).window) not in attentions:
                attentions[window] = PackedAttention(packing, backbone.rotary_emb, x, window)
            own = {matrix: tap for (at, matrix), tap in (taps or {}).items() if at == index}
            x, _ = run_layer(layer, model.config, None, x, State(), attentions[window], own)
        return (backbone.norm(x) if layers.stop == self.depth else x)[0]

    def tapped(self, x: Tensor, packing: Packing) -> Tensor:
        return x[0] if self.packs else packing.packed(x)

    def root(self) -> "StackBranches":
        """One row that has read nothing."""
        return StackBranches(self, self.empty(1))


class Branches(Protocol):
    """Rows of text that can each be continued in several ways."""

    def read(self, parents: Sequence[int], rows: Sequence[Tokens]) -> tuple[Tensor, Self]:
        """Go on from the numbered `parents` with `rows`. Returns the head's inputs [B,T,D], and the new rows."""


class StackBranches(NamedTuple):
    stack: Stack
    states: list[State]

    def read(self, parents: Sequence[int], rows: Sequence[Tokens]) -> tuple[Tensor, "StackBranches"]:
        ids, mask = self.stack.pad(rows)
        states = [state.select(parents) for state in self.states]
        hidden, states = self.stack.run(self.stack.embed(ids), ids, states, mask=None if mask.all() else mask)
        return hidden, StackBranches(self.stack, states)
