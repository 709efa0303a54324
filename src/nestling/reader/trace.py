"""Following a reading closely, beside its controls, for the report page."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling.models import GraftForCausalLM, NestlingCache, StreamingModel
from nestling.models.graft.controls import bare_backbone, window_cache
from nestling.models.levels import Pairs, Place
from nestling.report.reading import Mark, ReadingPage, Word

SHOWN_TOKENS = 3000  # at each end of the text
_BLOCK = 64  # tokens to a point of the curves


class Trace:
    """Give it to each `Reader.read`, and then `write` the page. It reads along with the controls, which takes time.

    `frozen` has the same memory to start from, with its levels stopped. `window only` is a graft's bare backbone.
    """

    def __init__(self, model: StreamingModel, tokenizer: PreTrainedTokenizerBase, cache: NestlingCache) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.controls = {"frozen": (model, cache.copy())}
        if isinstance(model, GraftForCausalLM):
            self.controls["window only"] = bare_backbone(model, model.config.window), window_cache(model, cache)
        self.tokens, self.marks = 0, list[Mark]()
        self.drift = [(0, self._drift(cache))]
        self.first, self.last = list[Word](), deque[Word](maxlen=SHOWN_TOKENS)
        self._words: dict[int, Word] = {}
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._start = cache.length
        self._chunk_start = 0 if cache.open_tokens is None else -int(cache.open_tokens)

    def score(self, ids: Tensor, cache: NestlingCache) -> Tensor:
        """The model's losses [1,T] for a segment ids [1,T+1], as `model.score` gives them."""
        for number, token in enumerate(ids[0, 1:].tolist(), self.tokens):
            self._words[number] = word = Word(self._decoder.step(self.tokenizer.backend_tokenizer, token) or "")
            (self.first if number < SHOWN_TOKENS else self.last).append(word)
        with self._listening():
            losses = {"this reading": self.model.score(ids[:, :-1], ids[:, 1:], cache)}
        frozen, self.model.frozen = self.model.frozen, True
        try:
            for name, (control, own_cache) in self.controls.items():
                losses[name] = control.score(ids[:, :-1], ids[:, 1:], own_cache)
        finally:
            self.model.frozen = frozen
        self._note(losses, cache)
        return losses["this reading"]

    def write(self, path: str | Path, title: str) -> None:
        """Save the report as one HTML file."""
        page = ReadingPage(
            title,
            self.model.config.name_or_path,
            self.model.config.levels,
            self.marks,
            self.drift,
            self.first,
            list(self.last),
        )
        page.write(Path(path))

    def _note(self, losses: Mapping[str, Tensor], cache: NestlingCache) -> None:
        rows = {name: values[0].tolist() for name, values in losses.items()}
        for number, loss in enumerate(rows["this reading"], self.tokens):
            self._words[number].loss = loss
        count = len(rows["this reading"])
        for start in range(0, count, _BLOCK):
            sums = {name: math.fsum(values[start : start + _BLOCK]) for name, values in rows.items()}
            self.marks.append(Mark(min(_BLOCK, count - start), sums))
        self.tokens += count
        self.drift.append((self.tokens, self._drift(cache)))
        waiting = self._chunk_start if self.model.config.levels and not self.model.frozen else self.tokens
        self._words = {number: word for number, word in self._words.items() if number >= waiting - 1}

    def _drift(self, cache: NestlingCache) -> list[float]:
        levels = self.model.levels()
        return levels.drift(cache.progress.learned)[0].tolist() if levels and cache.progress else []

    @contextmanager
    def _listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            self.model.on_chunk = self._note_chunk
            stack.callback(setattr, self.model, "on_chunk", None)
            if isinstance(self.model, GraftForCausalLM) and (memory := self.model.memory):
                stack.enter_context(memory.register_forward_pre_hook(self._note_position))
                stack.enter_context(memory.write_gate.register_forward_hook(self._note_rates))
            yield

    def _note_chunk(self, gradients: Mapping[Place, Pairs]) -> None:
        """A token's write into the levels is the size of its term of the chunk's gradient."""
        squares = [pairs.inputs[0].square().sum(-1) * pairs.errors[0].square().sum(-1) for pairs in gradients.values()]
        sizes = torch.stack(squares).sum(0).sqrt().nan_to_num(0, 0).tolist()
        for number, size in enumerate(sizes, self._chunk_start):
            if number in self._words:
                self._words[number].level_write = size
        self._chunk_start += len(sizes)

    def _note_position(self, _: Any, arguments: tuple[Any, ...]) -> None:
        self._first_input = int(arguments[3]["length"]) - self._start - 1  # Each input is the target before it.

    def _note_rates(self, _: Any, __: Any, logits: Tensor) -> None:
        for number, rate in enumerate(logits[0].chunk(2, -1)[0].sigmoid().mean(-1).tolist(), self._first_input):
            if number in self._words:
                self._words[number].memory_write = rate
