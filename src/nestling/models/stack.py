"""A model's layers outside its stream, for teaching it and for asking it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nestling.memory import State
from nestling.models.graft import GraftForCausalLM
from nestling.models.levels import Place, Tap
from nestling.models.streaming import StreamingModel

Tokens = Sequence[int]


class Stack:
    """Rows start empty and are padded on the right. No level learns, and a graft's attention sees the whole row."""

    def __init__(self, model: StreamingModel) -> None:
        self.model = model.variant(window=None, levels=()) if isinstance(model, GraftForCausalLM) else model
        self.depth, self.device = model.config.num_hidden_layers, model.device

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
        return self.model.get_input_embeddings()(ids)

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
