"""`learn` and `predict`, for a model and what it has been taught."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling.data.answers import Row, are_labels, report_near_twins
from nestling.errors import InputError, check_choice, check_count
from nestling.models import StreamingModel
from nestling.models.stack import Stack
from nestling.progress import Progress
from nestling.reader.learning.decoding import Decoder, Trie
from nestling.reader.learning.examples import Passes, Speller
from nestling.reader.learning.readout import LabelReadout, name_words, pooled_features
from nestling.reader.learning.taught import Taught
from nestling.reader.learning.teaching import RATES, Teaching, teach

READOUT = "readout"
METHODS = ("auto", READOUT, *RATES)
MODES = ("auto", "labels", "score", "free")
MOST_LABELS = 20_000

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Learned:
    """What `learn` reports. `labels` counts all so far, and `loss` is that of the levels' last pass."""

    examples: int
    method: str
    labels: int
    new_labels: int
    loss: float | None
    taught_bytes: int


class Pupil:
    """Neither method changes the model or the `taught` that it is given."""

    def __init__(self, model: StreamingModel, tokenizer: PreTrainedTokenizerBase, progress: Progress) -> None:
        self.model, self.stack, self.speller, self.progress = model, Stack(model), Speller(tokenizer), progress

    def learn(
        self, taught: Taught, rows: Sequence[Row], method: str = "auto", passes: Passes | None = None, **options: Any
    ) -> tuple[Taught, Learned]:
        """`options` are the fields of `Teaching`."""
        if not rows:
            raise InputError("there are no rows to learn from")
        for name in options.keys() - {one.name for one in fields(Teaching) if one.name != "rule"}:
            raise InputError(f"learn has no option {name!r}")
        method, before, loss = _method(taught, rows, method), len(taught.labels), None
        taught = replace(taught, is_free=method != READOUT and not are_labels(rows))
        if not taught.is_free:
            report_near_twins(rows, taught.labels)
            taught = replace(
                taught, labels=tuple(dict.fromkeys([*taught.labels, *(row.answer for row in rows)])), method=method
            )
            if len(taught.labels) > MOST_LABELS:
                raise InputError(f"that makes {len(taught.labels):,} labels, and the limit is {MOST_LABELS:,}")
        if method != READOUT:
            examples, teaching = list(map(self.speller.example, rows)), Teaching(rule=method, **options)
            taught, loss = teach(self.model, taught, examples, teaching, self.progress, passes)
        elif idle := options.keys() - {"seed"}:
            raise InputError(f"{min(idle)} is for the levels; the read-out takes one exact pass and has no options")
        else:
            taught = replace(taught, readout=self._write(taught, rows))
        count = len(taught.labels)
        return taught, Learned(len(rows), method, count, count - before, loss, taught.nbytes)

    def predict(self, taught: Taught, rows: Sequence[Row], mode: str = "auto", max_new_tokens: int = 128) -> list[str]:
        check_choice("mode", mode, MODES)
        check_count("max_new_tokens", max_new_tokens)
        if mode == "auto":
            mode = "labels" if taught.labels and not taught.is_free else "free"
        if mode == "free" and not taught.changes:
            logger.warning("the levels have been taught nothing, so these are the model's own answers")
        if mode != "free" and not taught.labels:
            raise InputError("this memory has seen no labels to choose among; run learn first")
        if taught.method == READOUT and taught.readout and mode != "free":
            weights, biases = taught.readout.keys()
            scored = ((group, x @ weights.T + biases) for group, x in self._features(rows))
            picks = (pair for group, scores in scored for pair in zip(group, scores.argmax(1).tolist(), strict=True))
            return [taught.labels[at] for at in self._collect(picks, len(rows))]
        prompts = [[self.speller.start, *self.speller.prompt(row)] for row in rows]
        with taught.applied(self.model):
            decoder = Decoder(self.stack.root(), self.stack.head.weight)
            if mode == "free":
                return self.generate(decoder, prompts, max_new_tokens)
            return self.choose(decoder, prompts, taught.labels, scores_all=mode == "score")

    def choose(
        self, decoder: Decoder, prompts: list[list[int]], labels: Sequence[str], scores_all: bool = False
    ) -> list[str]:
        spelled = list(map(self.speller.answer, labels))
        picks = (
            decoder.likeliest(prompts, spelled)
            if scores_all
            else decoder.constrained(prompts, [Trie.of(spelled)] * len(prompts))
        )
        return [labels[at] for at in self._collect(picks, len(prompts))]

    def generate(self, decoder: Decoder, prompts: list[list[int]], most: int) -> list[str]:
        """Up to the end of a line."""
        return [text for text, _ in self._collect(decoder.lines(prompts, most, self.speller.tokenizer), len(prompts))]

    def features(self, rows: Sequence[Row]) -> Tensor:
        """[N,D], from the model as it was trained."""
        found = torch.empty(len(rows), self.model.config.hidden_size, dtype=torch.float64)
        for group, features in self._features(rows):
            found[group] = features
        return found

    def _features(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Tensor]]:
        return pooled_features(self.stack, self.speller.start, [self.speller.text(x.input, x.place) for x in rows])

    def _write(self, taught: Taught, rows: Sequence[Row]) -> LabelReadout:
        readout, done = taught.readout or LabelReadout.empty(self.model.config.hidden_size), 0
        numbers = {label: number for number, label in enumerate(taught.labels)}
        new = [Row(name_words(label), place="a label") for label in taught.labels[len(readout.counts) :]]
        readout = readout.with_labels(self.features(new))
        for group, features in self._features(rows):
            readout = readout.written(features, torch.tensor([numbers[rows[at].answer] for at in group]))
            self.progress("learning", (done := done + len(group)) / len(rows))
        return readout

    def _collect(self, numbered: Iterable[tuple[int, T]], count: int) -> list[T]:
        found = {}
        for at, value in numbered:
            found[at] = value
            self.progress("predicting", len(found) / count)
        return [found[at] for at in range(count)]


def _method(taught: Taught, rows: Sequence[Row], method: str) -> str:
    """By default labels go where the earlier ones went, or to the read-out, and longer answers to the levels."""
    check_choice("method", method, METHODS)
    if method != "auto":
        return method
    if not are_labels(rows):
        return "least_squares"
    return taught.method if taught.method in (READOUT, *RATES) else READOUT
