"""The untaught model's one reading of the documents, which settles what is worth asking, and in which words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data import encode, start_token_id
from nestling.data.notes import Note
from nestling.models.packing import Tokens
from nestling.models.stack import Stack
from nestling.reader.learning.examples import by_length
from nestling.reader.studying.phrases import SMALL_WORDS, Gap, Word, gaps, sentences, split_words

_WORDS_FOR_A_GAP = 8  # A sentence gets one answer for every so many words, and the next best a share of one.
_FAINTEST = 0.5  # A smaller share would be too little practice to stick.
# In nats. What the model can guess within the sentence it may still fail to answer, and long phrases always surprise.
_LEAST_SURPRISE, _MOST_SURPRISE = 4.0, 14.0
_APPEAL = {"date": 7.0, "number": 5.0, "name": 3.0, "plain": 0.6}  # how likely people are to ask for each kind
_VERB_CHANCE = 0.04  # A word is a verb if an article is this likely after it.
_CLASSES, _NEIGHBOURS = 5, 6
_COMMON_WORD = re.compile(r" [a-z]{3,}")


class Topic(NamedTuple):
    """A gap in the numbered `note`, with its share of the practice."""

    gap: Gap
    note: int
    weight: float


class Surveyor:
    def __init__(self, stack: Stack, tokenizer: PreTrainedTokenizerBase) -> None:
        self.stack, self.tokenizer, self.start = stack, tokenizer, start_token_id(tokenizer)
        self.articles = [encode(tokenizer, word)[-1] for word in (" the", " a", " an", " its", " their", " his")]
        spelled = enumerate(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))
        self.common = {at: x[1:] for at, x in spelled if _COMMON_WORD.fullmatch(x) and x[1:] not in SMALL_WORDS}

    @torch.no_grad()
    def topics(self, notes: Sequence[Note]) -> Iterator[tuple[list[Topic], float]]:
        """Some sentences' topics at a time, and the share of the sentences done."""
        found = [(at, x) for at, note in enumerate(notes) for x in sentences(note.text) if split_words(x)]
        if not found:
            return
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
        spelled = self.tokenizer([f"{notes[at].title}\n{x}" for at, x in found], **options)
        counts, done = [Counter(x.text for x in split_words(note.text)) for note in notes], 0
        for group in by_length(spelled["input_ids"], 512):
            rows, topics, leads = [[self.start, *spelled["input_ids"][at]] for at in group], list[Topic](), []
            for at, row, hidden in zip(group, rows, self._hidden(rows), strict=True):
                note, sentence = found[at]
                ends = np.array(spelled["offset_mapping"][at])[:, 1] - len(notes[note].title) - 1
                logs = self.stack.logits(hidden[: len(row)]).log_softmax(1)
                losses = -logs[range(len(row) - 1), row[1:]].cpu().numpy()
                words = _with_verbs(split_words(sentence), ends, logs[1:, self.articles].exp().sum(1).cpu().numpy())
                for gap, weight in _shared_out(gaps(words), notes[note].title, counts[note], ends, losses):
                    topics.append(Topic(gap, note, weight))
                    leads.append(row[: _last_token(words[gap.stop - 1], ends) + 2])
            named = zip(topics, self._classes(leads), strict=True)
            done += len(group)
            yield [x._replace(gap=x.gap._replace(classes=classes)) for x, classes in named], done / len(found)

    @torch.no_grad()
    def neighbours(self, words: Iterable[str]) -> dict[str, list[str]]:
        """For each of the words that is one token, those whose embeddings lie nearest."""
        known = {word: token for token, word in self.common.items()}
        if not (asked := sorted(set(words) & known.keys())):
            return {}
        table, names = self.stack.embed(torch.tensor(list(known.values()), device=self.stack.device)), list(known)
        table, rows = F.normalize(table - table.mean(0), dim=1), {word: row for row, word in enumerate(names)}
        blocks = table[[rows[word] for word in asked]].split(512)
        nearest = torch.cat([ops.linear(x, table).topk(min(_NEIGHBOURS + 1, len(names))).indices for x in blocks])
        return {word: [names[at] for at in row[1:]] for word, row in zip(asked, nearest.tolist(), strict=True)}

    def _classes(self, leads: Sequence[Tokens]) -> list[list[str]]:
        """The likeliest words after each lead and "and other", as "metals" is after "made of tin and other"."""
        if not leads or not self.common:
            return [[] for _ in leads]
        rows, names = [[*lead, *encode(self.tokenizer, " and other")] for lead in leads], list(self.common.values())
        last = self._hidden(rows)[range(len(rows)), [len(row) - 1 for row in rows]]
        likeliest = self.stack.logits(last)[:, list(self.common)].topk(min(_CLASSES, len(names))).indices
        return [[names[at] for at in row] for row in likeliest.tolist()]

    def _hidden(self, rows: Sequence[Tokens]) -> Tensor:
        packing = self.stack.pack(rows)
        return packing.padded(self.stack.run_packed(self.stack.embed(packing.ids), packing, range(self.stack.depth)))


def _last_token(word: Word, ends: np.ndarray) -> int:
    """`ends` [T] are the characters at which the sentence's tokens end."""
    return min(int(ends.searchsorted(word.stop)), len(ends) - 1)


def _with_verbs(words: list[Word], ends: np.ndarray, articles: np.ndarray) -> list[Word]:
    """`articles` [T] has the chance of an article after each token."""

    def is_verb(word: Word) -> bool:
        is_inner = word is not words[-1]
        return is_inner and (articles[_last_token(word, ends)] > _VERB_CHANCE or word.text.endswith(("ed", "ly")))

    return [word._replace(kind="verb") if word.kind == "plain" and is_verb(word) else word for word in words]


def _shared_out(
    found: list[Gap], title: str, counts: Counter[str], ends: np.ndarray, losses: np.ndarray
) -> list[tuple[Gap, float]]:
    """A sentence's practice goes to what surprises the model, is said once only, and is not given away by the title."""
    titled, weighed = {word.text.lower() for word in split_words(title)}, []
    for gap in found:
        words = gap.words[gap.first : gap.stop]
        if {re.sub(r"\Ws$", "", word.text.lower()) for word in words} <= titled:
            continue
        surprise = min(_MOST_SURPRISE, float(losses[(ends > words[0].start) & (ends <= words[-1].stop)].sum()))
        appeal = 0.2 if gap.stop == 1 and gap.kind == "name" else _APPEAL[gap.kind]  # Any first word has a capital.
        if gap.kind == "plain":
            appeal *= min(2, len(words)) * (2 if gap.stop == len(gap.words) else 1)
        weighed.append(
            (gap, (surprise + _LEAST_SURPRISE) ** 2 * appeal / min(counts[word.text] or 1 for word in words))
        )
    if not weighed:
        return []
    count = min(len(weighed), max(1, round(len(found[0].words) / _WORDS_FOR_A_GAP)))
    weighed = sorted(weighed, key=lambda pair: -pair[1])[: count + 1]
    shares = [(gap, min(1.0, weight / weighed[count - 1][1])) for gap, weight in weighed]
    return [(gap, share) for gap, share in shares if share >= _FAINTEST]
