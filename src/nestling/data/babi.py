"""bAbI's stories (Weston et al., 2015): reading a task's file, and the prompt that asks a question."""

import re
from pathlib import Path
from typing import NamedTuple

from nestling.data.documents import read_documents
from nestling.errors import InputError

_LINE = re.compile(r"([0-9]+)\s+([^?]+)(?:\?\s*([^\s].*?)(?:\s+([0-9 ]+))?)?")
# A model that was not tuned to follow instructions needs the answer's opening words.
_OPENINGS = {
    r"Where is (.+)\?": r"\1 is in the",
    r"Where was (.+) before (.+)\?": r"Before \2, \1 was in the",
    r"Who has (.+)\?": r"\1 is now with",
}


class Story(NamedTuple):
    """A question, its answer, and the facts told before it. `supporting` are those that the file says it rests on."""

    facts: list[str]
    question: str
    answer: str
    supporting: tuple[str, ...] = ()


def read_babi(path: Path) -> list[Story]:
    """Lines are numbered from 1 within each story. A question's line goes on with a tab and its answer."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name one task's file, such as qa1_single-supporting-fact_test.txt")
    text = "".join(document.text for document in read_documents(path))
    stories = []
    facts: dict[int, str] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        match = _LINE.fullmatch(line.strip())
        if not match:
            raise InputError(f"{path}, line {number} is neither a numbered fact nor a question with its answer")
        if int(match[1]) == 1:
            facts = {}
        if match[3] is None:
            facts[int(match[1])] = match[2]
        elif facts:
            supporting = tuple(facts[number] for number in map(int, (match[4] or "").split()) if number in facts)
            stories.append(Story(list(facts.values()), match[2] + "?", match[3].lower(), supporting))
    if not stories:
        raise InputError(f"{path} holds no bAbI questions")
    return stories


def question_prompt(question: str) -> str:
    """The text that the answer to `question` continues."""
    return f"Question: {question}\nAnswer: {answer_opening(question)}".rstrip()


def answer_opening(question: str) -> str:
    """The words that lead up to the answer, such as "Mary is in the". Some kinds of question have none."""
    for pattern, opening in _OPENINGS.items():
        match = re.fullmatch(pattern, question)
        if match:
            words = match.expand(opening)
            return words[0].upper() + words[1:]
    return ""
