"""A row of the table: a memory, at the width that gives it the same state as the others."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import torch

from nestling import memory
from nestling.errors import InputError

_WIDTHS = range(8, 4097, 2)


@dataclass(frozen=True)
class Row:
    """A memory with one head, of its own `width`, in a model whose width is the column's.

    One that has a window sees as many tokens as it is wide, unless its options say.
    """

    name: str
    mixer: str
    options: dict[str, Any]
    width: int

    @classmethod
    def matched(cls, name: str, mixer: str, options: dict[str, Any], state: int) -> "Row":
        """The row whose state is nearest to `state` numbers in each layer."""
        narrowest = cls(name, mixer, options, _WIDTHS[0])
        above = bisect_left(_WIDTHS, state, key=lambda width: replace(narrowest, width=width).state())
        candidates = [replace(narrowest, width=width) for width in _WIDTHS[max(above - 1, 0) : above + 1]]
        return min(candidates, key=lambda row: abs(row.state() - state))

    def all_options(self) -> dict[str, Any]:
        window = {"window": self.width} if "window" in memory.option_names(self.mixer) else {}
        return window | self.options

    def layer(self) -> memory.Memory:
        """The memory, with nothing allocated."""
        try:
            with torch.device("meta"):
                return memory.create(self.mixer, self.width, 1, **self.all_options())
        except TypeError as error:
            raise InputError(f"options has a value of the wrong type: {error}") from error

    def state(self) -> int:
        """The numbers that a layer carries for one sequence. If they grow, those after as many tokens as it is wide."""
        layer = self.layer()
        keys_and_values = 0 if layer.bounded else 2 * self.width * self.width
        return keys_and_values + sum(tensor.numel() for tensor in layer.initial_state(1).values())

    def model_shape(self) -> dict[str, Any]:
        """The row's part of a `NestlingConfig`."""
        return {"mixer_size": self.width, "num_attention_heads": 1, "mixer_options": self.all_options()}
