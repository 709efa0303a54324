"""Text that the untaught model writes itself, on which studying must leave its predictions as they were."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data import encode, start_token_id
from nestling.models.stack import Stack
from nestling.reader.learning.examples import Batch, Example, Passes, by_length, upper_hidden

ROWS, LENGTH = 64, 64
# Left to itself, a chat model would write nothing but chat.
_OPENINGS = ("The", "In 19", "It was", "A", "After the", "During", "He", "She", "By the", "At", "One of the", "On")


class Anchor(NamedTuple):
    """Sampled `examples`, with the head's inputs `hidden` [N,T,D] that they had in the untaught model."""

    examples: list[Example]
    hidden: Tensor

    @classmethod
    @torch.no_grad()
    def sample(cls, stack: Stack, tokenizer: PreTrainedTokenizerBase, passes: Passes, seed: int) -> Self:
        generator, start = torch.Generator().manual_seed(seed), start_token_id(tokenizer)
        rows = [[start, *encode(tokenizer, _OPENINGS[row % len(_OPENINGS)])] for row in range(ROWS)]
        hidden, branches = stack.root().read([0] * ROWS, rows)
        last = hidden[range(ROWS), [len(row) - 1 for row in rows]]
        for _ in range(LENGTH + 1 - min(map(len, rows))):
            logits = ops.linear(last, stack.head.weight).float().cpu()
            logits[:, tokenizer.all_special_ids] = -torch.inf
            below = logits.softmax(1).cumsum(1) < torch.rand(ROWS, 1, generator=generator)
            tokens = below.sum(1, keepdim=True).clamp(max=len(tokenizer) - 1).tolist()
            rows = [row + token for row, token in zip(rows, tokens, strict=True)]
            hidden, branches = branches.read(range(ROWS), tokens)
            last = hidden[:, 0]
        examples = [Example(tuple(row[: LENGTH + 1]), LENGTH) for row in rows]
        for _ in passes.prepare(stack, examples):
            pass
        groups = ([examples[at] for at in group] for group in by_length([x.ids for x in examples]))
        return cls(examples, torch.cat([upper_hidden(stack, passes.batch(stack, group)) for group in groups]))

    def divergence(self, stack: Stack, rows: Sequence[int], batch: Batch, hidden: Tensor) -> Tensor:
        """KL(untaught || now) in nats a token, where the `batch` of these `rows` now gives `hidden` [B,T,D]."""
        now, before = (F.log_softmax(ops.linear(x, stack.head.weight).float(), -1) for x in (hidden, self.hidden[rows]))
        return F.kl_div(now[batch.mask], before[batch.mask], reduction="batchmean", log_target=True)
