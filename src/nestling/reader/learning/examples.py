"""Rows as tokens, and tokens as batches."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data import encode, start_token_id
from nestling.data.answers import Row
from nestling.errors import InputError
from nestling.models.levels import Place, Tap
from nestling.models.packing import Packing, Tokens
from nestling.models.stack import Stack

LONGEST_EXAMPLE = 2048
BATCH_TOKENS = 1024  # of a batch that only goes forwards, with its padding
_STEP_TOKENS = 2048  # A batch with more is cut into several.
_KEPT_NUMBERS = 1 << 28  # 1 GiB


class Example(NamedTuple):
    """Tokens whose last `answered` are scored."""

    ids: tuple[int, ...]
    answered: int


class Speller:
    """A row is its input, a line that says `Answer:`, the answer and a line break."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.start = tokenizer, start_token_id(tokenizer)
        self.cue, self.end = encode(tokenizer, "\nAnswer:"), encode(tokenizer, ".\n")[-1]

    def text(self, text: str, place: str = "a text") -> list[int]:
        if len(ids := encode(self.tokenizer, text)) > LONGEST_EXAMPLE:
            raise InputError(f"{place} has {len(ids):,} tokens, and the limit is {LONGEST_EXAMPLE:,}")
        return ids

    def prompt(self, row: Row) -> list[int]:
        """Without the start token."""
        return self.text(row.input, row.place) + self.cue

    def answer(self, answer: str, place: str = "an answer") -> list[int]:
        return [*self.text(" " + answer, place), self.end]

    def example(self, row: Row) -> Example:
        answer = self.answer(row.answer, row.place)
        return Example((self.start, *self.prompt(row), *answer), len(answer))


class Batch(NamedTuple):
    """The layer `first`'s inputs `x` [N,D]; and the places `scored` [S] in it, with their `targets` and `rows` [S]."""

    x: Tensor
    first: int
    packing: Packing
    scored: Tensor
    targets: Tensor
    rows: Tensor

    def by_row(self, losses: Tensor) -> Tensor:
        """The sums [B] of the scored tokens' `losses` [S]."""
        return losses.new_zeros(len(self.packing.grid)).index_add(0, self.rows, losses)


class Passes:
    """Makes batches. The layers below `first` do not learn, so each prepared example goes through them once."""

    def __init__(self, first: int) -> None:
        self.first, self.kept, self.room = first, dict[tuple[int, ...], Tensor](), _KEPT_NUMBERS

    def prepare(self, stack: Stack, examples: Sequence[Example]) -> Iterator[float]:
        """Run those that there is room for, in batches of like length. Yields the share done."""
        new = list(dict.fromkeys(example.ids[:-1] for example in examples if example.ids[:-1] not in self.kept))
        for number, group in enumerate(groups := list(by_length(new))):
            if self.room <= 0:
                return
            for row, x in self._lower(stack, [new[at] for at in group]).items():
                self.kept[row], self.room = x.clone(), self.room - x.numel()
            yield (number + 1) / len(groups)

    def batch(self, stack: Stack, examples: Sequence[Example]) -> Batch:
        rows = [example.ids[:-1] for example in examples]
        lower = ChainMap(self._lower(stack, [row for row in rows if row not in self.kept]), self.kept)
        packing = stack.pack(rows)
        answers = [
            (number, column - 1, x.ids[column])
            for number, x in enumerate(examples)
            for column in range(len(x.ids) - x.answered, len(x.ids))
        ]
        numbers, columns, targets = packing.ids.new_tensor(answers).T
        x = packing.packed(pad_sequence([lower[row] for row in rows], batch_first=True))
        return Batch(x, self.first, packing, packing.grid[numbers, columns], targets.contiguous(), numbers)

    @torch.no_grad()
    def _lower(self, stack: Stack, rows: Sequence[tuple[int, ...]]) -> dict[tuple[int, ...], Tensor]:
        if not rows:
            return {}
        packing = stack.pack(rows)
        x = packing.padded(stack.run_packed(stack.embed(packing.ids), packing, range(self.first)))
        return {row: states[: len(row)] for row, states in zip(rows, x, strict=True)}


class KeptBranches(NamedTuple):
    """`Branches` for prompts that are asked many times. Whole rows go through the upper layers again, and no others."""

    stack: Stack
    passes: Passes
    rows: Sequence[Tokens] = ((),)

    def read(self, parents: Sequence[int], rows: Sequence[Tokens]) -> tuple[Tensor, "KeptBranches"]:
        whole = [(*self.rows[parent], *row) for parent, row in zip(parents, rows, strict=True)]
        examples = [Example((*ids, 0), len(row)) for ids, row in zip(whole, rows, strict=True)]
        for _ in self.passes.prepare(self.stack, examples):
            pass
        hidden = scored_hidden(self.stack, self.passes.batch(self.stack, examples)).split(list(map(len, rows)))
        return pad_sequence(list(hidden), batch_first=True), self._replace(rows=whole)


def scored_hidden(stack: Stack, batch: Batch, taps: Mapping[Place, Tap] | None = None) -> Tensor:
    """The head's inputs [S,D] at the scored tokens."""
    return stack.run_packed(batch.x, batch.packing, range(batch.first, stack.depth), taps)[batch.scored]


def answer_losses(stack: Stack, batch: Batch, hidden: Tensor | None = None) -> Tensor:
    """The loss [S] of each scored token, from the batch's `scored_hidden` if that is at hand."""
    return ops.cross_entropy(stack.logits(scored_hidden(stack, batch) if hidden is None else hidden), batch.targets)


def by_length(rows: Sequence[Tokens], tokens: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """The rows' numbers, in groups of like length with about so many `tokens`."""
    group: list[int] = []
    for at in sorted(range(len(rows)), key=lambda at: len(rows[at])):
        if group and (len(group) + 1) * len(rows[at]) > tokens:
            yield group
            group = []
        group.append(at)
    if group:
        yield group


def shuffled_batches(examples: Sequence[Example], size: int, epochs: int, seed: int) -> list[list[Example]]:
    """Each epoch's batches."""
    random, batches = Random(seed), []
    for _ in range(epochs):
        order = random.sample(examples, len(examples))
        for some in (order[at : at + size] for at in range(0, len(order), size)):
            batches += [[some[at] for at in part] for part in by_length([x.ids for x in some], _STEP_TOKENS)]
    return batches
