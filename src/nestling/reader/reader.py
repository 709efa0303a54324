"""A model with one stream of text behind it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase

from nestling.data import load_tokenizer, start_token_id
from nestling.errors import InputError
from nestling.models import NestlingCache, NestlingForCausalLM, load
from nestling.reader.memory_file import load_memory, save_memory
from nestling.reader.reading import Reading
from nestling.reader.text import TextStream, TokenSource

SEGMENT_TOKENS = 512  # read in one call, rounded up to whole chunks


class Reader:
    """Reads texts as one stream, learning as it goes, and continues prompts from what it has read.

    Args:
        folder: a trained model and its tokenizer.
        memory: a file written by `save`, to go on from.
        frozen: use what the levels have learned, and stop their updates.
    """

    def __init__(self, folder: str | Path, memory: str | Path | None = None, frozen: bool = False) -> None:
        model = load(folder)
        if not (Path(folder) / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json; save the model's tokenizer there")
        try:
            tokenizer = load_tokenizer(str(folder))
        except InputError:
            raise
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._open(model, tokenizer, memory, frozen)

    @classmethod
    def from_model(
        cls,
        model: NestlingForCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        memory: str | Path | None = None,
        frozen: bool = False,
    ) -> Self:
        """A reader of a model at hand, which is left in the mode that it was in."""
        reader = cls.__new__(cls)
        reader._open(model, tokenizer, memory, frozen)
        return reader

    def _open(
        self, model: NestlingForCausalLM, tokenizer: PreTrainedTokenizerBase, memory: str | Path | None, frozen: bool
    ) -> None:
        if len(tokenizer) > model.config.vocab_size:
            raise InputError(
                f"the tokenizer {tokenizer.name_or_path} has {len(tokenizer)} tokens, "
                f"but the model only {model.config.vocab_size}"
            )
        self.model, self.tokenizer, self.frozen = model, tokenizer, frozen
        # The stream's last token is scored but not yet read: reading it predicts the next text's first.
        if memory is None:
            self.cache, self._waiting = model.new_cache(1), start_token_id(tokenizer)
        else:
            self.cache, self._waiting = load_memory(Path(memory), model)

    def read(
        self,
        text: str | Iterable[str],
        max_tokens: int | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Reading:
        """Score a text, or its first `max_tokens`, and learn from it. A call that fails leaves the memory as it was.

        An iterable gives the pieces of one text, cut anywhere. `progress` gets the number of tokens scored so far.
        """
        if max_tokens is not None and max_tokens < 0:
            raise InputError(f"max_tokens must not be negative, but is {max_tokens}")
        source, cache = TokenSource(self.tokenizer, text, max_tokens), self.cache.copy()
        waiting, tokens, loss = self._waiting, 0, 0.0
        with self._reading_mode():
            for segment, segment_loss in self._score(iter(source), cache):
                waiting, tokens, loss = segment[-1], tokens + len(segment), loss + segment_loss
                if progress:
                    progress(tokens)
        self.cache, self._waiting = cache, waiting
        return Reading(tokens, loss, source.bytes, cache.nbytes)

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 100,
        temperature: float = 0.0,
        top_p: float | None = None,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The text that follows the stream and `prompt`, up to the end of a document. The memory stays as it was.

        A `temperature` above 0 samples, from the likeliest tokens that make up `top_p`. `on_text` gets the text as it
        comes, in whole characters.
        """
        options = _sampling_options(max_new_tokens, temperature, top_p)
        if not max_new_tokens:
            return ""
        ids, cache, device = list(TokenSource(self.tokenizer, prompt, None)), self.cache.copy(), self.model.device
        stream, last = TextStream(self.tokenizer, ids, on_text), torch.tensor([ids[-1:] or [self._waiting]])
        with self._reading_mode(), _seeded(seed, device):
            for _ in self._score(iter(ids), cache):
                pass
            self.model.generate(
                last.to(device),
                attention_mask=torch.ones_like(last, device=device),
                cache=cache,
                omitted=cache.length,
                pad_token_id=start_token_id(self.tokenizer),
                streamer=stream,
                **options,
            )
        return stream.text

    def save(self, path: str | Path) -> None:
        """Write the memory to a file, atomically."""
        save_memory(Path(path), self.model, self.cache, self._waiting)

    def _score(self, tokens: Iterator[int], cache: NestlingCache) -> Iterator[tuple[list[int], float]]:
        """Go on from the waiting token, yielding each segment's tokens and their summed loss."""
        chunk, waiting = next(iter(self.model.config.levels), 1), self._waiting
        length = chunk * math.ceil(SEGMENT_TOKENS / chunk)
        # Segments end where chunks do, so that only a text's first and last chunks are ever replayed.
        while segment := list(islice(tokens, length - _open_tokens(cache) % chunk)):
            ids = torch.tensor([[waiting, *segment]], device=self.model.device)
            losses = self.model.score(ids[:, :-1], ids[:, 1:], cache)
            waiting = segment[-1]
            yield segment, math.fsum(losses[0].tolist())

    @contextmanager
    def _reading_mode(self) -> Iterator[None]:
        training, frozen = self.model.training, self.model.frozen
        self.model.eval().frozen = self.frozen
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(training).frozen = frozen


def _open_tokens(cache: NestlingCache) -> int:
    return 0 if cache.open_tokens is None else int(cache.open_tokens)


def _sampling_options(max_new_tokens: int, temperature: float, top_p: float | None) -> dict[str, Any]:
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens must not be negative, but is {max_new_tokens}")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}")
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1, "do_sample": temperature > 0}
    if temperature > 0:  # Left alone, transformers would also keep only the 50 likeliest tokens.
        options |= {"temperature": float(temperature), "top_p": top_p or 1.0, "top_k": 0}
    return options


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Sample from `seed`, if there is one, and leave the caller's random numbers as they were."""
    if seed is not None and not -(2**63) <= seed < 2**64:
        raise InputError(f"seed must fit in 64 bits, unlike {seed}")
    with torch.random.fork_rng([] if device.type == "cpu" else [device], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
