"""`study`: choose what to ask, practise it in new wordings, and test what stuck."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from random import Random
from time import monotonic

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data.notes import Note
from nestling.errors import InputError
from nestling.models import StreamingModel
from nestling.models.level_config import check_count
from nestling.models.stack import Stack
from nestling.reader.learning.examples import BATCH_TOKENS, Example, Passes, by_length
from nestling.reader.learning.taught import Bookmark, Taught
from nestling.reader.learning.teaching import Part, Progress, Teacher, Teaching, answer_parts
from nestling.reader.studying.anchor import Anchor
from nestling.reader.studying.asking import Questioner
from nestling.reader.studying.practice import Gap, gaps, sentences

_BATCH, _SORTED_BATCHES = 16, 8
_WORDS_FOR_A_GAP = 6  # A sentence gets one answer's worth of practice for every so many words.
_MOST_SURPRISE = 12.0  # nats. A long phrase surprises more only for being long.
_OBSERVED = 2  # questions for each answer's worth, whose inputs later study will spare
_TESTED, _MOST_TESTED = 4, 2000
_TEST_SHARE = 0.9  # of the time, after which the self-test begins


@dataclass(frozen=True, kw_only=True)
class Studying:
    """docs/studying.md describes each setting."""

    minutes: float = 30.0
    practice: int = 40
    depth: int = 15
    rate: float = 1.0
    distillation: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("practice", self.practice)
        if not (self.minutes > 0 and 0 <= self.distillation <= 1000):
            raise InputError(f"minutes must be above 0, and distillation from 0 to 1,000; unlike {self}")


@dataclass(frozen=True)
class SelfTest:
    """How many of a document's questions, in wordings that were kept out of practice, got exactly their answer."""

    title: str
    asked: int
    right: int


@dataclass(frozen=True)
class Studied:
    """`done` is the share of the practice that has been done. Below 1, studying the same documents goes on."""

    documents: int
    questions: int
    done: float
    seconds: float
    self_test: list[SelfTest]


class Student:
    """One study of `notes`. `keep` is given what was taught when it ends, also by Ctrl-C, but not by a failure."""

    def __init__(
        self, model: StreamingModel, tokenizer: PreTrainedTokenizerBase, notes: Sequence[Note], studying: Studying
    ) -> None:
        self.model, self.tokenizer, self.notes, self.studying = model, tokenizer, notes, studying
        self.teaching = Teaching(rate=studying.rate, depth=studying.depth, seed=studying.seed)
        self.stack, self.passes = Stack(model), Passes(self.teaching.layers(model)[0])
        self.questioner, self.started = Questioner(self.stack, tokenizer), monotonic()

    def run(self, taught: Taught, keep: Callable[[Taught], None], progress: Progress) -> Studied:
        teacher = Teacher(self.model, taught, self.teaching, together=True)
        weighted = self._weigh(progress)
        if not (worth := sum(weight for own in weighted for _, weight in own)):
            raise InputError("the documents hold no name, number or phrase to ask about")
        tests = [self._self_test(own) for own in weighted[:_MOST_TESTED]]
        practice = partial(self._practice, list(chain.from_iterable(weighted)), {x for own in tests for x, _ in own})
        steps = math.ceil(worth * self.studying.practice / _BATCH)
        digest = hashlib.sha256(
            json.dumps([self.notes, asdict(replace(self.studying, minutes=1))]).encode()
        ).hexdigest()
        first = step = taught.bookmark.step if taught.bookmark and taught.bookmark.digest == digest else 0
        progress("sampling text to hold the model to", 0.0)
        anchor = Anchor.sample(self.stack, self.tokenizer, self.passes, self.studying.seed + taught.studies)

        def result() -> Taught:
            mark = Bookmark(digest, step) if step < steps else None
            return replace(teacher.result, bookmark=mark, studies=taught.studies + (step == steps))

        with teacher.lesson():
            if not first:
                self._observe(
                    teacher, anchor, islice(practice(), math.ceil(worth * _OBSERVED / _BATCH)), worth, progress
                )
            teacher.invert()
            try:
                for examples in islice(practice(), first, steps):
                    share = max(step / steps, self._spent() / _TEST_SHARE)
                    is_last = step + 1 == steps or share >= 1
                    loss = teacher.step(self._parts(examples, anchor, step), max(0.05, 1 - share), is_last)
                    progress(f"practising, loss {loss:.2f}", min(1.0, share))
                    step += 1
                    if is_last:
                        break
            except KeyboardInterrupt:
                keep(result())
                raise
            keep(result())
            marks = self._mark(tests, progress)
        return Studied(len(self.notes), (step - first) * _BATCH, step / steps, monotonic() - self.started, marks)

    def _spent(self) -> float:
        return (monotonic() - self.started) / (60 * self.studying.minutes)

    @torch.no_grad()
    def _weigh(self, progress: Progress) -> list[list[tuple[Gap, float]]]:
        """Each note's gaps, which share a sentence's practice by how much they surprise the untaught model."""
        found = [
            (at, note.title, x, own)
            for at, note in enumerate(self.notes)
            for x in sentences(note.text)
            if (own := gaps(note.title, x))
        ]
        texts = [f"{title}\n{sentence}" for _, title, sentence, _ in found]
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
        spelled = self.tokenizer(texts, **options) if texts else {"input_ids": []}
        weighted, done = [list[tuple[Gap, float]]() for _ in self.notes], 0
        for group in by_length(spelled["input_ids"], BATCH_TOKENS // 2):
            if self._spent() > 1 / 2:
                raise InputError(
                    f"half of {self.studying.minutes:g} minutes did not suffice to read the documents once; allow more"
                )
            ids, _ = self.stack.pad([[self.questioner.speller.start, *spelled["input_ids"][at]] for at in group])
            hidden, _ = self.stack.run(self.stack.embed(ids[:, :-1]), ids[:, :-1], self.stack.empty(len(group)))
            losses = ops.cross_entropy(ops.linear(hidden, self.stack.head.weight), ids[:, 1:]).cpu().numpy()
            for at, row in zip(group, losses, strict=True):
                (note, title, _, own), ends = found[at], np.array(spelled["offset_mapping"][at])[:, 1]
                weighted[note] += _shared_out(own, ends - len(title) - 1, row[: len(ends)])
            progress("reading the documents", (done := done + len(group)) / len(found))
        return weighted

    def _practice(self, weighted: list[tuple[Gap, float]], held_out: set[str]) -> Iterator[list[Example]]:
        """Endless batches. Each round gives a gap as many questions as it weighs, give or take one."""
        random, waiting = Random(self.studying.seed), list[Example]()
        while True:
            chosen = [gap for gap, weight in weighted for _ in range(int(weight + random.random()))]
            for gap in random.sample(chosen, len(chosen)):
                if (question := gap.question(random)) not in held_out:
                    waiting.append(self.questioner.example(question, gap.answer))
                if len(waiting) == _BATCH * _SORTED_BATCHES:
                    waiting.sort(key=lambda example: len(example.ids))
                    starts = random.sample(range(0, len(waiting), _BATCH), _SORTED_BATCHES)
                    yield from [waiting[at : at + _BATCH] for at in starts]
                    waiting = []

    def _observe(
        self, teacher: Teacher, anchor: Anchor, batches: Iterator[list[Example]], worth: float, progress: Progress
    ) -> None:
        held = ([anchor.examples[at] for at in group] for group in by_length([x.ids for x in anchor.examples]))
        for done, examples in enumerate(chain(held, batches)):
            teacher.observe(self.passes.batch(self.stack, examples))
            progress("measuring the questions' inputs", min(1.0, done * _BATCH / _OBSERVED / worth))
            if self._spent() > 2 / 3:
                break

    def _parts(self, examples: list[Example], anchor: Anchor, step: int) -> list[Part]:
        parts = answer_parts(self.stack, [self.passes.batch(self.stack, examples)])
        if self.studying.distillation:
            rows = [step % len(anchor.examples)]
            batch = self.passes.batch(self.stack, [anchor.examples[at] for at in rows])
            parts.append(
                Part(batch, lambda x: self.studying.distillation * anchor.divergence(self.stack, rows, batch, x))
            )
        return parts

    def _self_test(self, weighted: list[tuple[Gap, float]]) -> list[tuple[str, str]]:
        random, heaviest = Random(f"test {self.studying.seed}"), sorted(weighted, key=lambda pair: -pair[1])[:_TESTED]
        return [(gap.question(random), gap.answer) for gap, _ in heaviest]

    def _mark(self, tests: list[list[tuple[str, str]]], progress: Progress) -> list[SelfTest]:
        asked = [(note, question, answer) for note, own in enumerate(tests) for question, answer in own]
        right = [0] * len(tests)
        answers = self.questioner.answers([self.questioner.prompt(question) for _, question, _ in asked], 24)
        for done, (at, answer) in enumerate(answers, 1):
            right[asked[at][0]] += answer.text.casefold() == asked[at][2].casefold()
            progress("testing", done / len(asked))
        return [
            SelfTest(note.title, len(own), count) for note, own, count in zip(self.notes, tests, right, strict=False)
        ]


def _shared_out(found: list[Gap], ends: np.ndarray, losses: np.ndarray) -> list[tuple[Gap, float]]:
    """`ends` [T] are the characters at which the sentence's tokens end, and `losses` [T] theirs."""
    surprises = []
    for gap in found:
        first, last = gap.words[gap.first], gap.words[gap.stop - 1]
        surprise = float(losses[(ends > first.start) & (ends <= last.start + len(last.text))].sum())
        surprises.append((min(surprise, _MOST_SURPRISE) + 1) ** 2 * gap.appeal)
    worth = max(1.0, len(found[0].words) / _WORDS_FOR_A_GAP)
    return [(gap, worth * surprise / sum(surprises)) for gap, surprise in zip(found, surprises, strict=True)]
