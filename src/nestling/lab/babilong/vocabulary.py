"""A vocabulary of whole words, which is small enough for a model of a few thousand parameters."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from random import Random

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from nestling.data.babi import question_prompt
from nestling.data.corpus import Text
from nestling.data.excerpts import spread
from nestling.data.tokenizer import START_TOKEN
from nestling.lab.babilong.stories import TASKS, tell

UNKNOWN_WORD = "<|unknown|>"
_STORIES = 40  # of each task, which is enough to use all of its words
_SAMPLE_CHARACTERS = 1 << 19
_SAMPLE_EXCERPTS = 256
_NORMALIZER = normalizers.Lowercase()
_SPLITTER = pre_tokenizers.BertPreTokenizer()


def word_tokenizer(text: Text, vocab_size: int) -> PreTrainedTokenizerBase:
    """The words of all tasks, then the commonest of `text`, in lower case. Every other word is one unknown token."""
    sample = text.excerpt(spread(text.characters, _SAMPLE_CHARACTERS, _SAMPLE_EXCERPTS))
    counts = Counter(word for piece in sample.pieces() for word in split_words(piece))
    words = [START_TOKEN, UNKNOWN_WORD]
    for task in TASKS:
        words += task_words(task)
    words += [word for word, _ in counts.most_common(vocab_size)]
    vocabulary = {word: number for number, word in enumerate(list(dict.fromkeys(words))[:vocab_size])}

    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN_WORD))
    tokenizer.normalizer = _NORMALIZER
    tokenizer.pre_tokenizer = _SPLITTER
    tokenizer.post_processor = processors.TemplateProcessing(f"{START_TOKEN} $A", special_tokens=[(START_TOKEN, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START_TOKEN, eos_token=START_TOKEN, pad_token=START_TOKEN
    )


@cache
def task_words(task: str) -> Sequence[str]:
    """The words and marks of a task's facts, prompts and answers."""
    random = Random(0)
    events = [event for _ in range(_STORIES) for event in tell(task, random)]
    questions = {question for event in events for group in (event.questions, *event.easier) for question in group}
    texts = {event.fact for event in events} | {f"{question_prompt(text)} {answer}" for text, answer in questions}
    return sorted({word for text in texts for word in split_words(text)})


def split_words(text: str) -> list[str]:
    """The words and marks of a text, of which each is one token."""
    return [word for word, _ in _SPLITTER.pre_tokenize_str(_NORMALIZER.normalize_str(text))]
