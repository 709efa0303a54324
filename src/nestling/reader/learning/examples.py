"""Rows as tokens, and tokens as batches."""

from collections.abc import Iterator, Sequence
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
from nestling.models.stack import Stack, Tokens

LONGEST_EXAMPLE = 2048
BATCH_TOKENS = 1024  # of a batch that only goes forwards, with its padding
_SORTED_BATCHES = 4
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
    """The layer `first`'s inputs `x` [B,T,D]; `ids` and `mask` [B,T]; and where `targets` [N] are `scored` [B,T]."""

    x: Tensor
    first: int
    ids: Tensor
    mask: Tensor
    scored: Tensor
    targets: Tensor


class Passes:
    """Makes batches. The layers below `first` do not learn, so each example goes through them once."""

    def __init__(self, first: int) -> None:
        self.first, self.kept, self.room = first, dict[tuple[int, ...], Tensor](), _KEPT_NUMBERS

    def prepare(self, stack: Stack, examples: Sequence[Example]) -> Iterator[float]:
        """Run those that there is room for, in batches of like length. Yields the share done."""
        new = list(dict.fromkeys(example.ids[:-1] for example in examples if example.ids[:-1] not in self.kept))
        for number, group in enumerate(groups := list(by_length(new))):
            if self.room <= 0:
                return
            for at, x in zip(group, self._lower(stack, [new[at] for at in group]), strict=True):
                self.kept[new[at]], self.room = x.clone(), self.room - x.numel()
            yield (number + 1) / len(groups)

    def batch(self, stack: Stack, examples: Sequence[Example]) -> Batch:
        rows = [example.ids[:-1] for example in examples]
        lower = [self.kept[row] for row in rows] if all(row in self.kept for row in rows) else self._lower(stack, rows)
        ids, mask = stack.pad(rows)
        starts = torch.tensor([len(example.ids) - 1 - example.answered for example in examples], device=ids.device)
        scored = mask & (torch.arange(ids.shape[1], device=ids.device) >= starts[:, None])
        targets = ids.new_tensor([token for x in examples for token in x.ids[len(x.ids) - x.answered :]])
        return Batch(pad_sequence(lower, batch_first=True), self.first, ids, mask, scored, targets)

    @torch.no_grad()
    def _lower(self, stack: Stack, rows: Sequence[Tokens]) -> list[Tensor]:
        ids, _ = stack.pad(rows)
        x, _ = stack.run(stack.embed(ids), ids, stack.empty(len(rows))[: self.first])
        return [states[: len(row)] for states, row in zip(x, rows, strict=True)]


def upper_hidden(stack: Stack, batch: Batch, taps: dict | None = None) -> Tensor:
    """The head's inputs [B,T,D]."""
    return stack.run(batch.x, batch.ids, stack.empty(len(batch.x))[batch.first :], batch.first, taps=taps)[0]


def answer_losses(stack: Stack, batch: Batch, hidden: Tensor | None = None) -> Tensor:
    """The loss [N] of each scored token, from the batch's `upper_hidden` if that is at hand."""
    logits = ops.linear((upper_hidden(stack, batch) if hidden is None else hidden)[batch.scored], stack.head.weight)
    return ops.cross_entropy(logits.float(), batch.targets)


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
    """Each epoch's batches. A few at a time are sorted by length, which saves padding and keeps them mixed."""
    random, batches = Random(seed), []
    for _ in range(epochs):
        order, span = random.sample(examples, len(examples)), _SORTED_BATCHES * size
        order = [
            x for at in range(0, len(order), span) for x in sorted(order[at : at + span], key=lambda x: len(x.ids))
        ]
        epoch = [order[at : at + size] for at in range(0, len(order), size)]
        batches += random.sample(epoch, len(epoch))
    return batches
