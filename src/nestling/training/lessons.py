"""What a graft trains on: passages and invented facts, each put through the frozen backbone once.

The memory sits above the backbone, so these hidden states can be spliced into any number of long episodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from nestling.data import encode, start_token_id
from nestling.data.needles import draw_keys, training_fact
from nestling.errors import InputError
from nestling.files import atomic_write
from nestling.models import GraftForCausalLM, NestlingCache
from nestling.models.graft.controls import bare_backbone

_SEGMENT = 256
_BREAKS = (" ", " ", "\n", "\n\n", ". ", ".\n\n")


class Stretch(NamedTuple):
    """Tokens `ids` [T] with the backbone's final `hidden` states [T,D]."""

    ids: Tensor
    hidden: Tensor

    def part(self, start: int | None, stop: int | None) -> "Stretch":
        return Stretch(self.ids[start:stop], self.hidden[start:stop])

    @staticmethod
    def join(stretches: Sequence["Stretch"]) -> "Stretch":
        return Stretch(*map(torch.cat, zip(*stretches, strict=True)))


class Example(NamedTuple):
    """A needle, and its question followed by the answer, which is the last `answered` tokens."""

    needle: Stretch
    question: Stretch
    answered: int


@dataclass(frozen=True)
class Lessons:
    """Passages `ids` [N,L], with their `hidden` states [N,L,D] under the window and `teacher` ones without it."""

    ids: Tensor
    hidden: Tensor
    teacher: Tensor
    examples: list[Example]

    def passage(self, index: int) -> Stretch:
        return Stretch(self.ids[index], self.hidden[index])

    def split(self) -> tuple[Self, Self]:
        """Lessons for training, and the last passage with its share of the examples for validation."""
        cut = len(self.examples) - len(self.examples) // len(self.ids)
        parts = ((slice(-1), self.examples[:cut]), (slice(-1, None), self.examples[cut:]))
        train, valid = (type(self)(self.ids[n], self.hidden[n], self.teacher[n], some) for n, some in parts)
        return train, valid

    def save(self, path: Path) -> None:
        facts = Stretch.join([stretch for example in self.examples for stretch in example[:2]])
        sizes = torch.tensor([[len(e.needle.ids), len(e.question.ids), e.answered] for e in self.examples])
        tensors = {"ids": self.ids, "hidden": self.hidden, "teacher": self.teacher, "sizes": sizes}
        with atomic_write(path) as temporary:
            save_file(tensors | {"fact_ids": facts.ids, "fact_hidden": facts.hidden}, temporary)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        try:
            saved = load_file(path, str(device))
        except SafetensorError:
            raise InputError(f"{path} is damaged; remove it to have it made again") from None
        sizes = saved["sizes"][:, :2].flatten().tolist()
        parts = list(map(Stretch, saved["fact_ids"].split(sizes), saved["fact_hidden"].split(sizes)))
        examples = list(map(Example, parts[::2], parts[1::2], saved["sizes"][:, 2].tolist()))
        return cls(saved["ids"], saved["hidden"], saved["teacher"], examples)


@torch.no_grad()
def prepare_lessons(
    model: GraftForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    text: np.ndarray,
    shape: tuple[int, int],
    facts: int,
    seed: int,
    progress: Callable[[float], None],
) -> Lessons:
    """Read `shape` = (passages, length) from all along the tokens `text`, with `facts` facts branching off each passage."""
    passages, length = shape
    student, teacher = bare_backbone(model, model.config.window), bare_backbone(model, None)
    random, rows, examples = Random(seed), [], []
    for number in range(passages):
        start = len(text) * number // passages
        ids = torch.tensor(
            [[start_token_id(tokenizer), *text[start : start + length - 1].tolist()]], device=model.device
        )
        caches, hidden, taught = (student.new_cache(), teacher.new_cache()), [], []
        segments = ids.split(_SEGMENT, 1)
        needles: dict[int, Stretch] = {}
        questions: dict[int, Stretch] = {}
        spelled = sorted((_spell_fact(tokenizer, random) for _ in range(facts)), key=lambda fact: len(fact[1]))
        for done, segment in enumerate(segments):
            hidden.append(student.hidden_states(segment, caches[0])[0])
            taught.append(teacher.hidden_states(segment, caches[1])[0])
            # A question branches off half a passage away from its needle, so that the two share no context.
            for stretches, kind, turn in (
                (needles, 0, done),
                (questions, 1, (done + len(segments) // 2) % len(segments)),
            ):
                chosen = range(facts * turn // len(segments), facts * (turn + 1) // len(segments))  # of like lengths
                branches = _branch(student, caches[0], [spelled[fact][kind] for fact in chosen])
                stretches.update(zip(chosen, branches, strict=True))
            progress((number + (done + 1) / len(segments)) / passages)
        examples += [Example(needles[fact], questions[fact], spelled[fact][2]) for fact in range(facts)]
        rows.append((ids[0], torch.cat(hidden).float(), torch.cat(taught).float()))
    all_ids, all_hidden, all_taught = map(torch.stack, zip(*rows, strict=True))
    return Lessons(all_ids, all_hidden, all_taught, examples)


def _spell_fact(tokenizer: PreTrainedTokenizerBase, random: Random) -> tuple[list[int], list[int], int]:
    """The tokens of a new fact's needle, those of its question with the answer, and how many the answer has."""
    fact = training_fact(random, *draw_keys(random, 1))
    question = random.choice(_BREAKS) + fact.question
    answered = encode(tokenizer, question + fact.answer)
    length = max(1, len(answered) - len(encode(tokenizer, question)))
    return encode(tokenizer, random.choice(_BREAKS) + fact.needle), answered, length


def _branch(model: GraftForCausalLM, cache: NestlingCache, rows: list[list[int]]) -> list[Stretch]:
    """Each of `rows` as it reads after the cache's one row. The cache stays as it is."""
    if not rows:
        return []
    copies, tokens = cache.copy(), [torch.tensor(row, device=model.device) for row in rows]
    copies.batch_repeat_interleave(len(rows))
    hidden = model.hidden_states(pad_sequence(tokens, batch_first=True), copies).float()  # What follows is unseen.
    return [Stretch(ids, states[: len(ids)].clone()) for ids, states in zip(tokens, hidden, strict=True)]
