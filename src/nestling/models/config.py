"""The settings of a Nestling model."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from transformers import PreTrainedConfig

from nestling import memory
from nestling.errors import InputError

FORMAT_VERSION = 1
MATRICES = ("gate", "up", "down")


class NestlingConfig(PreTrainedConfig):
    """A stack of pre-norm blocks, each a memory and then a SwiGLU MLP that continuum levels may adapt.

    Args:
        mixer: one of `nestling.memory.names()`. It gets `chunk_size`, `hidden`, `window`, `backend` and
            `mixer_options`.
        intermediate_size: the MLP's width. By default 8/3 of `hidden_size`, rounded up to a multiple of 32.
        levels: the levels' chunk lengths, fastest first, each dividing the next. () gives a static MLP.
        level_layers: the layers that adapt. By default the upper half.
        level_matrices: which of their MLPs' "gate", "up" and "down" adapt.
        level_rank: limits the rank, and so the size, of each change.
        level_rate: the longest step, as a share of the trained matrix's norm. One number, or one for each level.
        level_decay: the share of a change that each update forgets. One number, or one for each level.
    """

    model_type = "nestling"
    has_no_defaults_at_init = True  # Save every setting, so that a later default cannot change a trained model.
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012

    def __init__(
        self,
        mixer: str = "hope",
        vocab_size: int = 4096,
        hidden_size: int = 256,
        num_hidden_layers: int = 4,
        num_attention_heads: int = 8,
        intermediate_size: int | None = None,
        levels: Sequence[int] = (256, 1024),
        level_layers: Sequence[int] | None = None,
        level_matrices: Sequence[str] = ("down",),
        level_rank: int | None = None,
        level_rate: float | Sequence[float] = 0.015,
        level_decay: float | Sequence[float] = 0.005,
        chunk_size: int | None = None,
        hidden: int | None = None,
        window: int | None = None,
        mixer_options: dict[str, Any] | None = None,
        backend: str = "auto",
        tie_word_embeddings: bool = True,
        bos_token_id: int | None = None,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
        use_cache: bool = True,
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        _check_count("format_version", format_version)
        if format_version > FORMAT_VERSION:
            raise InputError(
                f"the model has format version {format_version}, but this Nestling reads up to {FORMAT_VERSION}; "
                "upgrade nestling"
            )
        _check_count("hidden_size", hidden_size)
        super().__init__(**kwargs)
        self.format_version = format_version
        self.mixer, self.mixer_options, self.backend = mixer, mixer_options or {}, backend
        self.chunk_size, self.hidden, self.window = chunk_size, hidden, window
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.num_hidden_layers, self.num_attention_heads = num_hidden_layers, num_attention_heads
        self.intermediate_size = 32 * math.ceil(hidden_size / 12) if intermediate_size is None else intermediate_size
        self.levels, self.level_layers, self.level_matrices = map(_tupled, (levels, level_layers, level_matrices))
        self.level_rank, self.level_rate, self.level_decay = level_rank, _tupled(level_rate), _tupled(level_decay)
        self.tie_word_embeddings, self.use_cache = tie_word_embeddings, use_cache
        self.bos_token_id, self.eos_token_id, self.pad_token_id = bos_token_id, eos_token_id, pad_token_id
        self.check()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NestlingConfig) and self.to_json_string() == other.to_json_string()

    def check(self) -> None:
        """Raise `InputError` if a setting is wrong."""
        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            _check_count(name, getattr(self, name))
        for name in ("chunk_size", "hidden", "window", "level_rank"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads "
                f"({self.num_attention_heads})"
            )
        if not isinstance(self.mixer, str) or not isinstance(self.mixer_options, dict):
            raise InputError(f"mixer must be a name and mixer_options a dict: {self.mixer!r}, {self.mixer_options!r}")
        with torch.device("meta"):
            self.create_mixer()
        self._check_levels()

    def create_mixer(self) -> memory.Memory:
        """One block's memory."""
        common = {name: getattr(self, name) for name in ("chunk_size", "hidden", "window", "backend")}
        return memory.create(self.mixer, self.hidden_size, self.num_attention_heads, **common | self.mixer_options)

    def adapted_layers(self) -> list[int]:
        """The layers that the levels adapt, lowest first."""
        if not self.levels:
            return []
        return sorted(self.level_layers or range(self.num_hidden_layers // 2, self.num_hidden_layers))

    def for_each_level(self, name: str) -> list[float]:
        """`level_rate` or `level_decay`, as one number for each level."""
        given = getattr(self, name)
        values = list(given) if isinstance(given, list | tuple) else [given] * len(self.levels)
        if len(values) != len(self.levels) or not all(isinstance(v, int | float) and 0 <= v <= 1 for v in values):
            raise InputError(f"{name} must be a number from 0 to 1, or one for each of {self.levels}, not {given!r}")
        return values

    def _check_levels(self) -> None:
        if not isinstance(self.levels, list | tuple):
            raise InputError(f"levels must be a list of chunk lengths, such as (256, 1024), not {self.levels!r}")
        for length in self.levels:
            _check_count("each of levels", length)
        if any(slower % faster for faster, slower in pairwise(self.levels)):
            raise InputError(f"levels go fastest first and each must divide the next, unlike {self.levels}")
        if self.level_layers is not None:
            _check_choice("level_layers", self.level_layers, range(self.num_hidden_layers))
        _check_choice("level_matrices", self.level_matrices, MATRICES)
        if self.levels:
            self.for_each_level("level_rate")
            self.for_each_level("level_decay")


def _tupled(value: Any) -> Any:
    """JSON gives lists back where tuples went in."""
    return tuple(value) if isinstance(value, list | range) else value


def _check_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{name} must be a positive whole number, not {value!r}")


def _check_choice(name: str, chosen: Any, choices: Sequence[Any]) -> None:
    valid = isinstance(chosen, list | tuple) and all(type(one) is type(choices[0]) and one in choices for one in chosen)
    if not valid or not chosen or len(set(chosen)) < len(chosen):
        raise InputError(f"{name} must list one or more of {list(choices)}, each once, not {chosen!r}")
