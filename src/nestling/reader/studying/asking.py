"""Questions and their answers in a model's chat template, with nothing before them."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from nestling.errors import InputError
from nestling.models.stack import Stack
from nestling.reader.chat import frame_turn
from nestling.reader.learning.decoding import Decoder
from nestling.reader.learning.examples import Example, Speller
from nestling.reader.text import check_text


class Answer(NamedTuple):
    """`confidence` is the model's probability of exactly this answer."""

    text: str
    confidence: float


class Questioner:
    def __init__(self, stack: Stack, tokenizer: PreTrainedTokenizerBase) -> None:
        self.stack, self.tokenizer, self.speller = stack, tokenizer, Speller(tokenizer)
        one, other = (frame_turn(tokenizer, message, False, None) for message in ("A?", "Z!"))
        before, self.after = _shared(one.prompt, other.prompt), _shared(one.prompt[::-1], other.prompt[::-1])[::-1]
        self.before = before if before[:1] == [self.speller.start] else [self.speller.start, *before]
        self.space, self.stop = (
            "" if tokenizer.chat_template else " ",
            (one.stops or one.closing or [self.speller.end])[0],
        )

    def prompt(self, question: str) -> list[int]:
        if not check_text(question) or question.isspace():
            raise InputError("the question is empty")
        return [*self.before, *self.speller.text(self.space + question.strip(), "the question"), *self.after]

    def example(self, question: str, answer: str) -> Example:
        ids = [*self.speller.text(self.space + answer), self.stop]
        return Example((*self.prompt(question), *ids), len(ids))

    def answers(self, prompts: Sequence[Sequence[int]], most: int) -> Iterator[tuple[int, Answer]]:
        """Each prompt's number and its answer, up to the end of the turn or of a line."""
        decoder = Decoder(self.stack.root(), self.stack.head.weight)
        for at, (text, loss) in decoder.lines(prompts, most, self.tokenizer, [self.stop]):
            yield at, Answer(text, math.exp(-loss))


def _shared(first: list[int], second: list[int]) -> list[int]:
    """The tokens that both begin with."""
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
