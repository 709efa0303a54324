"""Text that the untaught model writes itself, on which studying must leave its predictions as they were."""

import re
from itertools import cycle, islice
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data import encode, start_token_id
from nestling.models.stack import Stack
from nestling.progress import Progress
from nestling.reader.learning.examples import Example, Passes, by_length, scored_hidden

LENGTH = 40
_MEASURED = 96  # rows
# Left to itself, a chat model would write nothing but chat.
_OPENINGS = "The town of,In,It was founded,He was born,After the,The species,She,By,The film was,The road,On,The ship"
# Studying disturbs numbers and names most, so the sample is made rich in them. A line break would end the prose.
_FAVOUR = {r"[^\n]*\n": 0.0, r" \d*$": 12.0, r" [A-Z]": 3.0}
_SHARPNESS = 1.2


class Anchor(NamedTuple):
    """Sampled `examples`. At each scored token, the head's input `hidden`, and its `expected` row [N,T,D]."""

    examples: list[Example]
    hidden: Tensor
    expected: Tensor

    @classmethod
    @torch.no_grad()
    def sample(
        cls, stack: Stack, tokenizer: PreTrainedTokenizerBase, count: int, seed: int, progress: Progress
    ) -> Self:
        generator, start = torch.Generator().manual_seed(seed), start_token_id(tokenizer)
        rows = [[start, *encode(tokenizer, opening)] for opening in islice(cycle(_OPENINGS.split(",")), count)]
        favour = _favour(tokenizer)
        hidden, branches = stack.root().read([0] * count, rows)
        lasts, expected = [hidden[range(count), [len(row) - 1 for row in rows]]], []
        for done in range(1, LENGTH + 1):
            chances = stack.logits(lasts[-1]).softmax(1)
            expected.append(_expected_row(stack, chances))
            sums = chances[:, : len(favour)].cpu().pow_(_SHARPNESS).mul_(favour).cumsum(1)
            tokens = torch.searchsorted(sums, sums[:, -1:] * torch.rand(count, 1, generator=generator)).tolist()
            rows = [row + token for row, token in zip(rows, tokens, strict=True)]
            if done < LENGTH:
                hidden, branches = branches.read(range(count), tokens)
                lasts.append(hidden[:, 0])
            progress("sampling text to hold the model to", done / LENGTH)
        return cls([Example(tuple(row), LENGTH) for row in rows], torch.stack(lasts, 1), torch.stack(expected, 1))

    def divergence(self, stack: Stack, row: int, hidden: Tensor) -> Tensor:
        """KL(untaught || now) summed over a row, whose head's inputs are now `hidden` [T,D].

        The gradient is exact. The value is the mean of both directions, which needs no logarithms that would cancel.
        """
        now = hidden.detach()
        gradient = _expected_row(stack, stack.logits(now).softmax(1)) - self.expected[row]
        return (gradient * (hidden - now + (now - self.hidden[row]) / 2)).sum()

    def drift(self, stack: Stack, passes: Passes) -> float:
        """The mean divergence of the model as it is now, in nats a token."""
        rows, total = self.examples[:_MEASURED], 0.0
        for group in by_length([x.ids for x in rows]):
            hidden = scored_hidden(stack, passes.batch(stack, [rows[at] for at in group])).split(LENGTH)
            total += sum(float(self.divergence(stack, at, x)) for at, x in zip(group, hidden, strict=True))
        return total / len(rows) / LENGTH


def _favour(tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """A factor [V] on each token's chance."""
    spelled = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    favour = torch.tensor([next((x for form, x in _FAVOUR.items() if re.match(form, text)), 1.0) for text in spelled])
    favour[tokenizer.all_special_ids] = 0
    return favour


def _expected_row(stack: Stack, chances: Tensor) -> Tensor:
    return ops.linear(chances, stack.head.weight.T).float()
