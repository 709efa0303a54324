"""`study`: choose what to ask, practise it in new wordings, and test what stuck."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from random import Random
from time import monotonic

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling.data.notes import Note
from nestling.errors import InputError, check_count
from nestling.models import StreamingModel
from nestling.models.stack import Stack
from nestling.progress import Progress
from nestling.reader.learning.examples import BATCH_TOKENS, Batch, Example, Passes, answer_losses, by_length
from nestling.reader.learning.taught import Bookmark, Taught
from nestling.reader.learning.teaching import Teacher, Teaching
from nestling.reader.studying.anchor import Anchor
from nestling.reader.studying.asking import Questioner
from nestling.reader.studying.practice import question
from nestling.reader.studying.survey import Surveyor, Topic

_BATCH = 16
_LEAST_PRACTICE, _MOST_PRACTICE, _ENOUGH_STEPS = 12, 48, 64  # The form of an answer takes steps to learn, too.
_FEWEST_ANCHORS, _MOST_ANCHORS = 48, 192
_ANCHOR_WEIGHT, _DAMPING = 10.0, 0.3  # in the moments, where a question weighs 1
_LEAST_RATE = 0.05  # as a share
_LEAST_KEPT, _DRIFT_POWER = 0.8, 2.5  # Drift grows with about that power of the change.
_OBSERVED, _PROTECTED = 2, 4  # questions for each answer's worth, that join the moments before and after the practice
_PROTECTION = 300.0  # the weight of each of the latter
_TESTED, _MOST_TESTED = 4, 2000
_PRACTICE_SHARE, _TEST_SHARE = 0.85, 0.94  # of the time, at which the practice ends and the self-test begins


@dataclass(frozen=True, kw_only=True)
class Studying:
    """docs/studying.md describes each setting."""

    minutes: float = 30.0
    practice: int | None = None
    depth: int = 15
    rate: float = 2.5
    distillation: float = 3.0
    drift: float = 0.014
    seed: int = 0

    def __post_init__(self) -> None:
        if self.practice is not None:
            check_count("practice", self.practice)
        if not (self.minutes > 0 and self.drift > 0 and 0 <= self.distillation <= 1000):
            raise InputError(f"minutes and drift must be above 0, and distillation from 0 to 1,000; unlike {self}")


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


def count_steps(worth: float, practice: int | None) -> int:
    """For so many answers' `worth` of topics. By default, a short study practises each more."""
    least, most = (math.ceil(worth * (practice or usual) / _BATCH) for usual in (_LEAST_PRACTICE, _MOST_PRACTICE))
    return min(most, max(least, _ENOUGH_STEPS))


class Student:
    """One study of `notes`. `keep` is given what was taught when it ends, also by Ctrl-C, but not by a failure."""

    def __init__(
        self, model: StreamingModel, tokenizer: PreTrainedTokenizerBase, notes: Sequence[Note], studying: Studying
    ) -> None:
        self.model, self.tokenizer, self.notes, self.studying = model, tokenizer, notes, studying
        self.teaching = Teaching(rate=studying.rate, depth=studying.depth, seed=studying.seed)
        self.stack, self.passes = Stack(model), Passes(self.teaching.layers(model)[0])
        self.questioner, self.started = Questioner(self.stack, tokenizer), monotonic()
        self.neighbours: dict[str, list[str]] = {}

    def run(self, taught: Taught, keep: Callable[[Taught], None], progress: Progress) -> Studied:
        teacher = Teacher(self.model, taught, self.teaching, together=True)
        with self.stack.quickened(self.teaching.precision):
            topics = self._survey(progress)
        worth, tests = sum(topic.weight for topic in topics), self._self_test(topics)
        practice = partial(self._practice, topics, {asked for _, asked in tests})
        steps = count_steps(worth, self.studying.practice)
        digest = hashlib.sha256(
            json.dumps([self.notes, asdict(replace(self.studying, minutes=1))]).encode()
        ).hexdigest()
        first = step = taught.bookmark.step if taught.bookmark and taught.bookmark.digest == digest else 0
        rows = min(_MOST_ANCHORS, max(_FEWEST_ANCHORS, steps))
        with self.stack.quickened(self.teaching.precision):
            anchor = Anchor.sample(self.stack, self.tokenizer, rows, self.studying.seed + taught.studies, progress)
            for share in self.passes.prepare(self.stack, anchor.examples):
                progress("reading that text", share)

        def result() -> Taught:
            mark = Bookmark(digest, step) if step < steps else None
            return replace(teacher.result, bookmark=mark, studies=taught.studies + (step == steps))

        with teacher.lesson():
            for group in by_length([x.ids for x in anchor.examples], BATCH_TOKENS // 2):
                batch = self.passes.batch(self.stack, [anchor.examples[at] for at in group])
                teacher.observe(batch, 0.0 if first else _ANCHOR_WEIGHT, outputs=True)
            if not first:  # A study that goes on has these in its moments.
                self._observe(teacher, islice(practice(), math.ceil(worth * _OBSERVED / _BATCH)), worth, progress)
            teacher.invert(_DAMPING, by_own=not first)
            before = anchor.drift(self.stack, self.passes) if taught.changes else 0.0
            try:
                for examples in islice(practice(), first, steps):
                    share = max(step / steps, self._spent() / _PRACTICE_SHARE)
                    is_last = step + 1 == steps or share >= 1
                    batch = self.passes.batch(self.stack, [*examples, anchor.examples[step % rows]])
                    losses_of = partial(self._losses, batch, anchor, step % rows)
                    loss = teacher.step(batch, max(_LEAST_RATE, 1 - share), is_last, losses_of)
                    progress(f"practising, loss {loss:.2f}", min(1.0, share))
                    step += 1
                    if is_last:
                        break
                teacher.scale(self._share_kept(anchor.drift(self.stack, self.passes) - before))
                if step == steps:  # Otherwise it would hinder this study's own going on.
                    self._protect(teacher, islice(practice(), math.ceil(worth * _PROTECTED / _BATCH)), worth, progress)
            except KeyboardInterrupt:
                keep(result())
                raise
            keep(result())
            marks = self._mark(tests, progress)
        return Studied(len(self.notes), (step - first) * _BATCH, step / steps, monotonic() - self.started, marks)

    def _share_kept(self, drift: float) -> float:
        """How much of this study's change keeps its drift within the limit. Drift falls much faster than accuracy."""
        return max(_LEAST_KEPT, (1 / max(1.0, drift / self.studying.drift)) ** (1 / _DRIFT_POWER))

    def _spent(self) -> float:
        return (monotonic() - self.started) / (60 * self.studying.minutes)

    def _survey(self, progress: Progress) -> list[Topic]:
        surveyor, topics = Surveyor(self.stack, self.tokenizer), []
        for some, share in surveyor.topics(self.notes):
            topics += some
            progress("reading the documents", share)
            if self._spent() > 1 / 2 and share < 1:
                minutes = self.studying.minutes
                raise InputError(f"half of {minutes:g} minutes did not suffice to read the documents once; allow more")
        if not topics:
            raise InputError("the documents hold no name, number or phrase to ask about")
        self.neighbours = surveyor.neighbours(word.text for topic in topics for word in topic.gap.words)
        return topics

    def _question(self, topic: Topic, random: Random) -> str:
        return question(topic.gap, self.notes[topic.note].title, self.neighbours, random)

    def _practice(self, topics: list[Topic], held_out: set[str]) -> Iterator[list[Example]]:
        """Endless batches. Each round gives a topic as many questions as it weighs, give or take one."""
        random, waiting = Random(self.studying.seed), list[Example]()
        while True:
            chosen = [topic for topic in topics for _ in range(int(topic.weight + random.random()))]
            for topic in random.sample(chosen, len(chosen)):
                if (asked := self._question(topic, random)) not in held_out:
                    waiting.append(self.questioner.example(asked, topic.gap.answer))
                if len(waiting) == _BATCH:
                    yield waiting
                    waiting = []

    def _observe(self, teacher: Teacher, batches: Iterator[list[Example]], worth: float, progress: Progress) -> None:
        for done, examples in enumerate(batches):
            for _ in self.passes.prepare(self.stack, examples):  # The practice begins with these same questions.
                pass
            teacher.observe(self.passes.batch(self.stack, examples))
            progress("measuring the questions' inputs", min(1.0, done * _BATCH / _OBSERVED / worth))
            if self._spent() > 2 / 3:
                break

    def _protect(self, teacher: Teacher, batches: Iterator[list[Example]], worth: float, progress: Progress) -> None:
        """Practice changes the upper layers' inputs, so those observed before it do not show where the answers lie."""
        for done, examples in enumerate(batches):
            teacher.protect(self.passes.batch(self.stack, examples), _PROTECTION)
            progress("protecting the answers from later study", min(1.0, done * _BATCH / _PROTECTED / worth))
            if self._spent() > _TEST_SHARE:
                break

    def _losses(self, batch: Batch, anchor: Anchor, row: int, hidden: Tensor) -> Tensor:
        """Those of the questions, and then that of the anchor's `row`."""
        asked = len(hidden) - anchor.examples[row].answered
        questions = batch._replace(targets=batch.targets[:asked], rows=batch.rows[:asked])
        drift = self.studying.distillation * anchor.divergence(self.stack, row, hidden[asked:])
        return torch.cat([questions.by_row(answer_losses(self.stack, questions, hidden[:asked]))[:-1], drift[None]])

    def _self_test(self, topics: list[Topic]) -> list[tuple[Topic, str]]:
        """A question on each of a note's weightiest topics."""
        random, counts, tests = Random(f"test {self.studying.seed}"), Counter[int](), []
        for topic in sorted(topics, key=lambda topic: -topic.weight):
            counts[topic.note] += 1
            if topic.note < _MOST_TESTED and counts[topic.note] <= _TESTED:
                tests.append((topic, self._question(topic, random)))
        return tests

    def _mark(self, tests: list[tuple[Topic, str]], progress: Progress) -> list[SelfTest]:
        asked, right = Counter(topic.note for topic, _ in tests), Counter[int]()
        answers = self.questioner.answers([self.questioner.prompt(text) for _, text in tests], 24)
        for done, (at, answer) in enumerate(answers, 1):
            right[tests[at][0].note] += answer.text.casefold() == tests[at][0].gap.answer.casefold()
            progress("testing", done / len(tests))
        return [SelfTest(note.title, asked[at], right[at]) for at, note in enumerate(self.notes[:_MOST_TESTED])]
