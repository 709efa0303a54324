"""Training examples: the facts and questions of a story, with sentences of books between them."""

from collections.abc import Sequence
from functools import cache, partial
from random import Random
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from nestling.data import encode, start_token_id
from nestling.data.babi import Story, answer_opening, question_prompt
from nestling.errors import InputError
from nestling.lab.babilong.stories import Question, tell
from nestling.lab.probes import ProbeBatch
from nestling.labels import UNSCORED

_SENTENCE_ENDS = (".", "!", "?")
_LONGEST_SENTENCE = 64  # A longer one is cut, so that the facts find places even in text without full stops.
_SENTENCE_TOKENS = 12  # a low guess of the mean, so that one draw of sentences nearly always suffices
_SPOILT_SHARE = 0.15  # of a decoy's tokens, besides the one or two that always are
_WHOLE_PROMPT_SHARE = 0.2  # of the questions in training. The others are cut to the answer's opening words, if any.
_EASIER_SHARE = 0.4  # How often each kind of easier question is asked, against the task's own.
_FINAL_QUESTIONS = 4
_LEAST_STORY_SHARE = 0.4  # of an example that its story may fill. Even short examples then have filler to pass over.
_GAP_CONCENTRATION = 0.2  # Most of an example's filler then falls in a few gaps, which a memory has to bridge.


class Line(NamedTuple):
    """The tokens of a fact or a question, and the target of the last one."""

    ids: list[int]
    target: int = UNSCORED


class Filler:
    """Sentences to draw at random from some tokens. Each is as likely as any other, until some are made commoner.

    A text of millions of tokens holds many sentences that are nearly facts, and a training example hardly any.
    Look-alikes and decoys bring more of them into it.
    """

    def __init__(self, ids: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> None:
        vocabulary = tokenizer.get_vocab()
        self.ids = np.asarray(ids)
        ends = 1 + np.flatnonzero(np.isin(self.ids[:-1], [vocabulary.get(mark, -1) for mark in _SENTENCE_ENDS]))
        self.starts = np.concatenate([[0], ends])
        self.sizes = np.minimum(np.diff(self.starts, append=len(self.ids)), _LONGEST_SENTENCE)
        self.cumulative = np.linspace(0, 1, len(self.starts) + 1)[1:]  # the chance of each sentence or an earlier one

    def favour_lookalikes(self, words: Sequence[int], share: float) -> None:
        """Give a `share` of the draws to sentences that have one of `words`, and as many to a rare word as to any."""
        weights = np.zeros(len(self.starts))
        for word in words:
            sentences = np.searchsorted(self.starts, np.flatnonzero(self.ids == word), "right") - 1
            np.add.at(weights, sentences, 1 / max(len(sentences), 1))
        if weights.any():
            self.cumulative = (1 - share) * self.cumulative + share * weights.cumsum() / weights.sum()

    def add_decoys(self, facts: Sequence[list[int]], words: Sequence[int], share: float) -> None:
        """Give a `share` of the draws to `facts` that are spoilt: some of their tokens become others of the text.

        No replacement is one of the task's `words`, so that no decoy is a fact.
        """
        random = np.random.default_rng(0)
        decoys = np.concatenate(facts)
        sizes = np.array([len(fact) for fact in facts])
        starts = sizes.cumsum() - sizes
        spoilt = random.random(len(decoys)) < _SPOILT_SHARE
        # Two draws, which may meet. A small model takes long to reject every decoy that differs in only one token.
        spoilt[starts + random.integers(sizes, size=(2, len(sizes)))] = True
        decoys[spoilt] = random.choice(self.ids[~np.isin(self.ids, words)], spoilt.sum())
        self.starts = np.append(self.starts, len(self.ids) + starts)
        self.sizes = np.append(self.sizes, sizes)
        self.ids = np.append(self.ids, decoys.astype(self.ids.dtype))
        self.cumulative = np.append((1 - share) * self.cumulative, np.linspace(1 - share, 1, len(facts) + 1)[1:])

    def draw(self, random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` tokens, and the positions in them at which a sentence starts."""
        chosen = np.zeros(0, np.int64)
        while self.sizes[chosen].sum() <= count:
            draws = random.random(count // _SENTENCE_TOKENS + 1) * self.cumulative[-1]
            chosen = np.append(chosen, np.searchsorted(self.cumulative, draws))
        sizes = self.sizes[chosen]
        breaks = sizes.cumsum() - sizes
        positions = np.arange(sizes.sum()) + np.repeat(self.starts[chosen] - breaks, sizes)
        return self.ids[positions[:count]], breaks[breaks <= count]


class Examples:
    """Makes batches from stories and a `Filler`. Only answers are targets, and no answer is ever an input."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, filler: Filler) -> None:
        self.filler = filler
        self.start_id = start_token_id(tokenizer)
        # A task has few different sentences, and encoding them anew would take as long as training on them.
        self.encode = cache(partial(encode, tokenizer))
        self.prompt = cache(question_prompt)
        self.opening = cache(answer_opening)

    def generated(self, task: str, rows: int, length: int, seed: Sequence[int]) -> ProbeBatch:
        """New stories with questions all along them. A story stops where it would not fit in `length` tokens."""
        random = Random(str(list(seed)))
        stories: list[list[Line]] = []
        while len(stories) < rows:
            room = round((length - 1) * random.uniform(_LEAST_STORY_SHARE, 1))
            lines = self._generate(task, room, random)
            if any(line.target != UNSCORED for line in lines):
                stories.append(lines)
        return self._batch(stories, length, np.random.default_rng(seed), _GAP_CONCENTRATION)

    def final_questions(self, stories: Sequence[Story], length: int, seed: Sequence[int]) -> ProbeBatch:
        """Stories as the benchmark asks them: all of the facts, and one question at the very end."""
        rows = []
        for story in stories:
            facts = [Line(self.encode(fact)) for fact in story.facts]
            rows.append([*facts, self._question(Question(story.question, story.answer))])
        return self._batch(rows, length, np.random.default_rng(seed), concentration=1.0)

    def _generate(self, task: str, room: int, random: Random) -> list[Line]:
        # It differs from story to story, so that a model cannot rely on questions to refresh its memory.
        asking_share = random.random() ** 0.5
        lines = []
        questions: list[Question] = []
        for event in tell(task, random):
            fact = Line(self.encode(event.fact))
            groups = [group for group in (*event.easier, event.questions) if group]
            reserved = len(self._question(groups[-1][0]).ids) if groups else 0
            if len(fact.ids) + reserved > room:
                break
            lines.append(fact)
            room -= len(fact.ids)
            questions = event.questions
            for group in groups:
                if random.random() < asking_share * (1 if group is questions else _EASIER_SHARE):
                    room = self._ask(random.choice(group), lines, room, random)
        for question in random.sample(questions, min(len(questions), _FINAL_QUESTIONS)):
            room = self._ask(question, lines, room, random)
        return lines

    def _ask(self, question: Question, lines: list[Line], room: int, random: Random) -> int:
        """Add a question to `lines` if it fits, and return the room that is left."""
        line = self._question(question, is_whole=random.random() < _WHOLE_PROMPT_SHARE)
        if len(line.ids) > room:
            return room
        lines.append(line)
        return room - len(line.ids)

    def _question(self, question: Question, is_whole: bool = True) -> Line:
        prompt = self.prompt(question.text)
        opening = self.opening(question.text)
        return Line(self.encode(opening if opening and not is_whole else prompt), self.encode(question.answer)[0])

    def _batch(
        self, stories: list[list[Line]], length: int, random: np.random.Generator, concentration: float
    ) -> ProbeBatch:
        """Each story's lines go between sentences, and its last line goes at the end.

        The gaps before the lines follow a Dirichlet distribution. A `concentration` of 1 gives uniform depths.
        """
        inputs = np.full((len(stories), length), self.start_id)
        targets = np.full_like(inputs, UNSCORED)
        for row, lines in enumerate(stories):
            sizes = [len(line.ids) for line in lines]
            count = length - 1 - sum(sizes)
            if count < 0:
                raise InputError(f"a length of {length} is too short: a story takes {length - count}")
            filler, breaks = self.filler.draw(random, count)
            depths = random.dirichlet(np.full(len(lines), concentration)).cumsum()[:-1]
            places = np.append(breaks[np.searchsorted(breaks, depths * count, "right") - 1], count)
            inputs[row, 1:] = np.insert(filler, np.repeat(places, sizes), [x for line in lines for x in line.ids])
            targets[row, places + np.cumsum(sizes)] = [line.target for line in lines]
        return ProbeBatch(inputs, targets)
