"""Practice questions, made from a sentence by hiding a phrase and garbling the rest. The rules assume English.

The garbling is the point: a model that has answered many careless wordings of a question also answers the user's.
"""

import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

SMALL_WORDS = frozenset(
    """
    a about above after again against all almost along also although am among an and another any are around as at be
    became because become been before being below between both but by can could did do does during each either even
    every for from had has have he her here him his how however i if in including into is it its just many may me
    might more most much must my nearly neither no nor not now of off often on once only onto or other our out over own
    per roughly same she should since so some still such than that the their them then there these they this those
    though through thus to too toward towards under until up upon us very was we were what when where whereas whether
    which while who whom whose why will with within without would yet you your
    """.split()  # noqa: SIM905
)
_PRONOUNS = frozenset(("it", "its", "he", "his", "she", "her", "they", "their"))
_PLACING = frozenset(("in", "at", "from", "near", "to", "on", "across", "beside"))
_MONTHS = "january february march april may june july august september october november december"
_COUNTS = "one two three four five six seven eight nine ten eleven twelve twenty hundred thousand million billion dozen"
_DATE = re.compile(rf"\b(1\d\d\ds?|20\d\ds?|century|{_MONTHS.replace(' ', '|')})\b", re.IGNORECASE)
_WORD = re.compile(r"[$£€]?\w+(?:(?:[-–'’/]|(?<=\d)[.,:](?=\d))\w+)*%?")  # noqa: RUF001
_SENTENCE_END = re.compile(
    r"(?<![ .][A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)(?<!Mrs\.)(?<=[.!?])[\"')\]]*\s+(?=[^a-z])|\n\s*\n|\n(?=[^a-z])"
)
_LONGEST_SENTENCE, _LONGEST_ANSWER, _LONGEST_WORD = 80, 6, 40  # words, words and characters
_NEAR = 6  # words from the answer, beyond which a question keeps fewer and fewer
_HELPERS = ("is", "was", "did", "does", "is the", "was the", "are", "were", "", "")


class Word(NamedTuple):
    """`start` counts characters in the sentence. A word that `joins` the one before has only a space between them."""

    text: str
    start: int
    joins: bool

    @property
    def is_small(self) -> bool:
        return self.text.lower() in SMALL_WORDS and not (self.text.isupper() and len(self.text) > 1)

    @property
    def kind(self) -> str:
        if self.text.lstrip("$£€")[0].isdigit() or self.text.lower() in _COUNTS.split():
            return "number"
        return "small" if self.is_small else "name" if self.text[0].isupper() else "plain"


class Gap(NamedTuple):
    """The `words` of a sentence from `first` to `stop`, as an answer."""

    title: str
    words: Sequence[Word]
    first: int
    stop: int

    @property
    def answer(self) -> str:
        return " ".join(word.text for word in self.words[self.first : self.stop])

    @property
    def appeal(self) -> float:
        """How likely people are to ask for this, roughly: for names and numbers, and for what a sentence ends on."""
        kind = self.words[self.first].kind
        if kind == "name" and self.stop == 1:  # Any first word has a capital.
            return 0.1
        return (
            4.0 if kind != "plain" else (2.0 if self.stop == len(self.words) else 0.5) / (self.stop - self.first) ** 2
        )

    def question(self, random: Random) -> str:
        """A new wording on each call."""
        before, after = (self._kept(side, random) for side in (self.words[: self.first][::-1], self.words[self.stop :]))
        before, asking, form = before[::-1], self._asking(random), random.random()
        named = self.title.lower() in " ".join(before + after).lower()
        if self.title and not named and random.random() < (0.95 if len(self.words) <= 3 * _NEAR else 0.4):
            side = random.choice((before, after))
            side.insert(
                random.choice((0, len(side))), f"{random.choice(('', '', 'of', 'in', 'the', 'for'))} {self.title}"
            )
        if form < 0.1:
            parts = [*before, asking.lower(), *after]
        else:
            body = before + after if form < 0.5 else after + before
            parts = [asking, random.choice(_HELPERS), *(random.sample(body, len(body)) if form > 0.75 else body)]
        text = " ".join(" ".join(parts).split())
        return text[0].upper() + text[1:] + "?"

    def _kept(self, side: Sequence[Word], random: Random) -> list[str]:
        """Some words of one side, nearest first. The title stays, and stands in for an opening pronoun."""
        share, titled, kept = random.uniform(0.5, 1), set(self.title.split()), []
        for distance, word in enumerate(side):
            if self.title and word.start == self.words[0].start and word.text.lower() in _PRONOUNS:
                kept.append(self.title)
            elif (word.text in titled and len(self.words) <= 3 * _NEAR) or random.random() < share * min(
                1, _NEAR / (distance + 1)
            ) * (0.6 if word.is_small else 1):
                kept.append(word.text)
        return kept

    def _asking(self, random: Random) -> str:
        kind, before = self.words[self.first].kind, self.words[self.first - 1].text.lower() if self.first else ""
        if _DATE.search(self.answer):
            return random.choice(("When", "When", "In what year", "What year", "What date", "How many", "What"))
        if kind == "number":
            return random.choice(("How many", "How many", "How much", "How long", "How", "What", "What number"))
        if kind == "name":
            return random.choice(
                ("Where" if before in _PLACING else "Who", "Who", "Where", "What", "Which", "What name")[
                    : random.choice((1, 6))
                ]
            )
        return random.choice(("What", "What", "What", "Which", "What kind of", "What type of", "How"))


def sentences(text: str) -> Iterator[str]:
    """Each is short enough to ask about."""
    for sentence in _SENTENCE_END.split(text):
        words = [word for word in sentence.split() if len(word) <= _LONGEST_WORD]
        yield from (" ".join(words[at : at + _LONGEST_SENTENCE]) for at in range(0, len(words), _LONGEST_SENTENCE))


def gaps(title: str, sentence: str) -> list[Gap]:
    """The sentence's names, numbers and the ends of its other phrases, but none that the title gives away."""
    words, end = [], -1
    for match in _WORD.finditer(sentence):
        words.append(Word(match[0], match.start(), sentence[end : match.start()] == " "))
        end = match.end()
    found, titled = dict[tuple[int, int], None](), set(_WORD.findall(title.lower()))
    for first, stop in _runs(words):
        if words[first].kind != "plain":
            found[first, stop] = None
            continue
        starts = [at for at in range(max(first, stop - 3), stop) if not _is_verb(words[at].text, at, stop)]
        found |= dict.fromkeys((at, stop) for at in starts if not _is_verb(words[stop - 1].text, stop - 1, stop))
    made = (Gap(title, words, first, min(stop, first + _LONGEST_ANSWER)) for first, stop in found)
    return [gap for gap in made if not set(re.sub("['’]s\\b", "", gap.answer.lower()).split()) <= titled]  # noqa: RUF001


def _runs(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    """Stretches of one kind. A name runs on through "of", and a date through its numbers."""
    first = 0
    while first < len(words):
        kind, stop = words[first].kind, first + 1
        while stop < len(words) and words[stop].joins:
            following = words[stop + 1] if stop + 1 < len(words) else words[stop]
            through = kind == "name" == following.kind and words[stop].text == "of" and following.joins
            dated = words[stop].text in _MONTHS.title().split() or (
                words[stop].kind == "number" and _has_month(words[first:stop])
            )
            if words[stop].kind != kind and not through and not (dated and kind in ("name", "number")):
                break
            stop += 1
        if kind != "small":
            yield first, stop
        first = stop


def _has_month(words: Sequence[Word]) -> bool:
    return any(word.text.lower() in _MONTHS.split() for word in words)


def _is_verb(word: str, at: int, stop: int) -> bool:
    """A guess. People seldom ask for a verb or an adverb."""
    return len(word) > 4 and word.endswith(("ed", "ly") if at + 1 == stop else ("ed", "ly", "s"))
