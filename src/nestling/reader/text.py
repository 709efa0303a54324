"""Between text and tokens: counting the bytes of what is read, and spelling what is generated."""

from collections.abc import Callable, Collection, Iterable, Iterator

from tokenizers import decoders
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from nestling.data import encode_pieces
from nestling.errors import InputError

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes


def check_text(piece: str) -> int:
    """Refuse anything but valid Unicode, and return its length in UTF-8."""
    if not isinstance(piece, str):
        raise InputError(f"a text must be a string or an iterable of strings, not of {type(piece).__name__}")
    try:
        return len(piece.encode())
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: it holds {piece[error.start]!r}") from None


class TokenSource:
    """The first `limit` tokens of one text. Once they are taken, `bytes` is the length of what they spell."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str | Iterable[str], limit: int | None) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        self.pieces = [text] if isinstance(text, str) else text
        self.bytes = 0

    def __iter__(self) -> Iterator[int]:
        taken = spelled = 0
        before: list[int] = []  # a text's first token may be spelled differently
        for ids in encode_pieces(self.tokenizer, self._count_bytes()):
            if self.limit is None:
                yield from ids
                continue
            head = ids[: self.limit - taken]
            yield from head
            spelled += self._spelled_bytes(before + head) - self._spelled_bytes(before)
            taken, before = taken + len(head), head[-1:]
            if len(head) < len(ids):
                self.bytes = spelled
                return

    def _count_bytes(self) -> Iterator[str]:
        """A whole text's own length is right even for a tokenizer that cannot spell it back."""
        for piece in self.pieces:
            self.bytes += check_text(piece)
            yield piece

    def _spelled_bytes(self, ids: list[int]) -> int:
        """Exact even if the tokens end inside a character."""
        if isinstance(self.tokenizer.backend_tokenizer.decoder, decoders.ByteLevel):
            return sum(map(len, self.tokenizer.convert_ids_to_tokens(ids)))  # one letter stands for one byte
        return len(_decode(self.tokenizer, ids).replace(_INCOMPLETE, "?").encode())


class TextStream(BaseStreamer):
    """Spells generated tokens as they come. It holds a character back until all of its bytes have."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        context: list[int],
        on_text: Callable[[str], object] | None,
        unspoken: Collection[int] = (),
    ) -> None:
        self.tokenizer, self.context, self.on_text, self.unspoken = tokenizer, context, on_text, unspoken
        self.held: list[int] = []
        self.text = ""

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # `generate` sends its prompt [B,T] first, and then tokens [B].
            self.held += [token for token in value.tolist() if token not in self.unspoken]
            if not (text := self._spell()).endswith(_INCOMPLETE):
                self._emit(text)

    def end(self) -> None:
        self._emit(self._spell())

    def _spell(self) -> str:
        """Alone, a word could lose the space before it."""
        return _decode(self.tokenizer, self.context + self.held)[len(_decode(self.tokenizer, self.context)) :]

    def _emit(self, text: str) -> None:
        if text:
            self.context, self.held, self.text = self.held, [], self.text + text
            if self.on_text:
                self.on_text(text)


def _decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)
