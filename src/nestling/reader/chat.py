"""The frame that a chat template puts around each turn, kept apart from what is said so that this stays text."""

import re
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from nestling.data import encode
from nestling.errors import InputError

_SLOT = "\ue000"  # A private-use character stands for each message.
_PLAIN = ("\nUser: ", "\nAssistant:", "\n")


class Turn(NamedTuple):
    """The tokens that ask for a reply, those that follow it, and those at which it ends."""

    prompt: list[int]
    closing: list[int]
    stops: list[int]


def frame_turn(tokenizer: PreTrainedTokenizerBase, message: str, first: bool, system: str | None) -> Turn:
    """One turn of a conversation. The `first`, or one with a `system` message, gets the template's opening too."""
    if not tokenizer.chat_template:
        before, after, closing = _PLAIN
        line_ends = [encode(tokenizer, "." + end)[-1] for end in ("\n", "\n\n")]
        return Turn(encode(tokenizer, (system or "") + before + message + after), encode(tokenizer, closing), line_ends)
    closing = _render(tokenizer, ["user", "assistant"], prompting=False)[-1]
    if first or system is not None:
        said = [message] if system is None else [system, message]
        frame = _render(tokenizer, ["system", "user"][-len(said) :], prompting=True)
    else:
        said, (*_, between, after) = [message], _render(tokenizer, ["user", "assistant", "user"], prompting=True)
        frame = [between.removeprefix(closing), after]
    ending = _spell(tokenizer, [closing], [])
    markers = [token for token in ending if token in tokenizer.added_tokens_decoder]
    return Turn(_spell(tokenizer, frame, said), ending, markers[:1])


def _render(tokenizer: PreTrainedTokenizerBase, roles: list[str], prompting: bool) -> list[str]:
    """The template's own text before, between and after the messages of these roles."""
    messages = [{"role": role, "content": _SLOT} for role in roles]
    try:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompting, enable_thinking=False
        )
    except TemplateError as error:
        raise InputError(f"the chat template of {tokenizer.name_or_path} refuses this chat: {error}") from error
    if len(frame := str(text).split(_SLOT)) != len(roles) + 1:
        raise InputError(f"the chat template of {tokenizer.name_or_path} leaves out or repeats a message")
    return frame


def _spell(tokenizer: PreTrainedTokenizerBase, frame: list[str], said: list[str]) -> list[int]:
    """Tokenise the frame with `said` in its gaps. Only the frame can spell a special token."""
    markers = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
    pattern = re.compile("(" + "|".join(map(re.escape, sorted(markers, key=len, reverse=True) or ["\0"])) + ")")
    ids, text = list[int](), ""
    for part, following in zip(frame, [*said, ""], strict=True):
        *pairs, rest = pattern.split(part)
        for before, marker in zip(pairs[::2], pairs[1::2], strict=True):
            ids, text = [*ids, *encode(tokenizer, text + before), markers[marker]], ""
        text += rest + following
    return ids + encode(tokenizer, text)
