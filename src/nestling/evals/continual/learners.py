"""The methods under test. Each learns one task after another, and is never told a test row's task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, zip_longest
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling.data import encode
from nestling.data.answers import Row
from nestling.evals.continual.prefix import PrefixBranches
from nestling.models import GraftForCausalLM
from nestling.progress import Progress, silent
from nestling.reader.learning.decoding import Decoder, Trie
from nestling.reader.learning.examples import KeptBranches, Passes
from nestling.reader.learning.pupil import Pupil
from nestling.reader.learning.readout import LabelReadout, name_words
from nestling.reader.learning.taught import Taught
from nestling.reader.learning.teaching import Teaching

CONTEXT_TOKENS = 4096


class Workbench:
    """A model, and the frozen work on it that all methods share."""

    def __init__(self, model: GraftForCausalLM, tokenizer: PreTrainedTokenizerBase, teaching: Teaching) -> None:
        self.model, self.tokenizer, self.teaching = model, tokenizer, teaching
        self.passes, self._features = Passes(teaching.layers(model)[0]), dict[str, Tensor]()
        self.progress: Progress = silent

    def pupil(self, model: GraftForCausalLM | None = None) -> Pupil:
        return Pupil(model or self.model, self.tokenizer, self.progress)

    def features(self, rows: Sequence[Row]) -> Tensor:
        new = [row for row in rows if row.input not in self._features]
        self._features.update(zip((row.input for row in new), self.pupil().features(new), strict=True))
        return torch.stack([self._features[row.input] for row in rows])


class Learner:
    """The untaught model, which the others extend. `stored` are the examples that a method keeps."""

    def __init__(self, bench: Workbench) -> None:
        self.bench, self.pupil, self.taught = bench, bench.pupil(), Taught()
        self.labels, self.stored = list[str](), list[Row]()

    @property
    def nbytes(self) -> int:
        """What it keeps between tasks."""
        return self.taught.nbytes + sum(len((row.input + row.answer).encode()) for row in self.stored)

    def learn(self, rows: Sequence[Row]) -> None:
        self.labels = list(dict.fromkeys([*self.labels, *(row.answer for row in rows)]))

    def choose(self, rows: Sequence[Row]) -> list[str]:
        with self._ready():
            return self.pupil.choose(self._decoder(repeats=True), self._prompts(rows), self.labels)

    def generate(self, rows: Sequence[Row], most: int) -> list[str]:
        with self._ready():
            return self.pupil.generate(self._decoder(), self._prompts(rows), most)

    def losses(self, rows: Sequence[Row]) -> list[float]:
        """Each answer's loss, in nats a token."""
        answers = [self.pupil.speller.answer(row.answer, row.place) for row in rows]
        with self._ready():
            found = dict(self._decoder().losses(self._prompts(rows), answers))
        return [found[at] / len(answer) for at, answer in enumerate(answers)]

    @contextmanager
    def _ready(self) -> Iterator[None]:
        with self.taught.applied(self.pupil.model), self.pupil.stack.quickened(self.bench.teaching.precision):
            yield

    def _decoder(self, repeats: bool = False) -> Decoder:
        stack = self.pupil.stack
        return Decoder(KeptBranches(stack, self.bench.passes) if repeats else stack.root(), stack.head.weight)

    def _prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        return [[self.pupil.speller.start, *self.pupil.speller.prompt(row)] for row in rows]


class Levels(Learner):
    """`learn` into `count` levels, each four times as slow as the last; or into the model's own."""

    def __init__(self, bench: Workbench, rule: str, count: int | None = None, **changes: Any) -> None:
        super().__init__(bench)
        if count:
            levels = tuple(256 * 4**level for level in range(count))
            self.pupil = bench.pupil(bench.model.variant(levels=levels, level_rate=0.0, level_decay=0.0))
        self.options = vars(replace(bench.teaching, rule=rule, **changes)).copy()
        self.rule = self.options.pop("rule")

    def learn(self, rows: Sequence[Row]) -> None:
        super().learn(rows)
        self.taught, _ = self.pupil.learn(self.taught, rows, self.rule, self.bench.passes, **self.options)


class Readout(Learner):
    """What `learn` does by default with labels, on the bench's kept features."""

    def __init__(self, bench: Workbench, damping: float) -> None:
        super().__init__(bench)
        self.damping, self.sums = damping, LabelReadout.empty(bench.model.config.hidden_size)

    def learn(self, rows: Sequence[Row]) -> None:
        super().learn(rows)
        if new := self.labels[len(self.sums.counts) :]:
            self.sums = self.sums.with_labels(self.bench.features([Row(name_words(label)) for label in new]))
        self.sums = self.sums.written(
            self.bench.features(rows), torch.tensor([self.labels.index(x.answer) for x in rows])
        )
        self.taught = Taught(labels=tuple(self.labels), readout=self.sums)

    def choose(self, rows: Sequence[Row]) -> list[str]:
        return [self.labels[at] for at in self.scores(rows).argmax(1).tolist()]

    def scores(self, rows: Sequence[Row]) -> Tensor:
        weights, biases = self.sums.keys(self.damping)
        return self.bench.features(rows) @ weights.T + biases


class Gaussian(Readout):
    """A Gaussian for each class on the same features, with one shrunk covariance."""

    @property
    def nbytes(self) -> int:
        return super().nbytes - self.sums.names.nbytes

    def scores(self, rows: Sequence[Row]) -> Tensor:
        means, white = self.sums.whitening(self.damping)
        return -torch.cdist(self.bench.features(rows) @ white, means @ white)


class InCA(Gaussian):
    """After Momeni et al. (2025): the Gaussians shortlist classes, and the model chooses among those in context.

    A model this small cannot summarise a class, so the prompt has stored `examples` of each instead.
    """

    def __init__(self, bench: Workbench, shortlist: int, examples: int) -> None:
        super().__init__(bench, 0.3)
        self.shortlist, self.examples = shortlist, examples

    def learn(self, rows: Sequence[Row]) -> None:
        super().learn(rows)
        self.stored += [row for own in _by_answer(rows) for row in own[: self.examples]]

    def choose(self, rows: Sequence[Row]) -> list[str]:
        speller, shown = self.pupil.speller, {own[0].answer: own for own in _by_answer(self.stored)}
        best = self.scores(rows).topk(min(self.shortlist, len(self.labels))).indices.flip(1).tolist()
        prompts = []
        for row, listed in zip(rows, best, strict=True):  # The likeliest class stands nearest the question.
            prefix = chain.from_iterable(speller.example(x).ids[1:] for at in listed for x in shown[self.labels[at]])
            prompts.append([speller.start, *prefix, *speller.prompt(row)])
        tries = [Trie.of([speller.answer(self.labels[at]) for at in listed]) for listed in best]
        with self._ready():
            picks = dict(self._decoder().constrained(prompts, tries))
        return [self.labels[listed[picks[at]]] for at, listed in enumerate(best)]


class InContext(Learner):
    """The examples that fit the context, shared out evenly over the answers or, with `by_task`, over the tasks.

    They are shown "shuffled", "grouped" in the order of learning, or "listed": shuffled, after a list of all labels.
    """

    def __init__(self, bench: Workbench, layout: str, by_task: bool = False, tokens: int = CONTEXT_TOKENS) -> None:
        super().__init__(bench)
        self.layout, self.by_task, self.groups = layout, by_task, list[list[Row]]()
        self.room = min(tokens, bench.model.backbone.config.max_position_embeddings * 3 // 4)
        self._root: PrefixBranches | None = None

    def learn(self, rows: Sequence[Row]) -> None:
        super().learn(rows)
        groups, room = (
            [*self.groups, *([list(rows)] if self.by_task else _by_answer(rows))],
            self.room - len(self._opening()),
        )
        kept = set()
        for row in filter(None, chain.from_iterable(zip_longest(*groups))):
            if (room := room - len(self.pupil.speller.example(row).ids) + 1) >= 0:
                kept.add(row)
        self.groups = [[row for row in group if row in kept] for group in groups]
        self.stored, self._root = list(chain.from_iterable(self.groups)), None

    def _opening(self) -> list[int]:
        listed = f"Each answer is one of: {', '.join(self.labels)}.\n" if self.layout == "listed" else ""
        return [self.pupil.speller.start, *encode(self.bench.tokenizer, listed)[: self.room // 2]]

    def _decoder(self, repeats: bool = False) -> Decoder:
        if self._root is None:
            shown = self.stored if self.layout == "grouped" else Random(0).sample(self.stored, len(self.stored))
            examples = chain.from_iterable(self.pupil.speller.example(row).ids[1:] for row in shown)
            self._root = PrefixBranches.of(self.pupil.stack, [*self._opening(), *examples])
        return Decoder(self._root, self.pupil.stack.head.weight, batch_tokens=384)

    def _prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        return list(map(self.pupil.speller.prompt, rows))


def _by_answer(rows: Sequence[Row]) -> list[list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.answer, []).append(row)
    return list(groups.values())
