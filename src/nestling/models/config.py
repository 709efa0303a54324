"""The settings of a Nestling model."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch

from nestling import memory
from nestling.continuum.level_optimizer import Site
from nestling.engine.level_config import FORMAT_VERSION, LARGEST_SIZE, MOST_LAYERS, LevelConfig
from nestling.engine.loading import TRAINED_TYPE
from nestling.errors import InputError, check_choice, check_count
from nestling.memory.first_defaults import FIRST_DEFAULTS
from nestling.memory.registry import option_defaults
from nestling.memory.resized import create_sized

WIRINGS = ("dealt", "sequential", "nested", "independent")
HOPE_ATTENTION = "hope_attention"


class NestlingConfig(LevelConfig):
    """A stack of pre-norm blocks, each a memory and then a SwiGLU MLP that continuum levels may adapt.

    Args:
        mixer: one of `nestling.memory.names()`, or a list that repeats up the stack. Each gets `chunk_size`,
            `hidden`, `window` and `backend`. "hope_attention" is "attention", with levels required.
        mixer_options: the mixer's other options. With a list of mixers, a dict of options for each name.
        mixer_size: the width of the memories, between linear maps from and to `hidden_size`. By default they have
            `hidden_size` itself, and no such maps.
        intermediate_size: the MLP's width. By default 8/3 of `hidden_size`, rounded up to a multiple of 32.
        levels: see `LevelConfig`, also for the `level_` settings.
        level_wiring: "dealt" gives each adapted block's one MLP to a level in turn. The others give such a block an
            MLP for each level: "sequential" (70), "nested" (72) or "independent" (74).
        mixer_defaults: for each mixer's name, the values of the options that were not given. It is filled in when a
            config is made and saved with it, so that a later change of a default does not change a saved model.
    """

    model_type = TRAINED_TYPE
    auto_classes = ("NestlingConfig", "NestlingForCausalLM")
    defining = (
        "mixer",
        "mixer_options",
        "chunk_size",
        "window",
        "num_attention_heads",
        "level_wiring",
        *LevelConfig.defining,
    )
    __eq__ = LevelConfig.__eq__  # Otherwise transformers generates one that compares few of the settings.

    def __init__(
        self,
        mixer: str | Sequence[str] = "hope",
        vocab_size: int = 4096,
        hidden_size: int = 256,
        num_hidden_layers: int = 4,
        num_attention_heads: int = 8,
        intermediate_size: int | None = None,
        levels: Sequence[int] = (256, 1024),
        level_layers: Sequence[int] | None = None,
        level_matrices: Sequence[str] = ("down",),
        level_rank: int | None = None,
        level_rule: str = "clipped",
        level_rate: float | Sequence[float] = 0.015,
        level_decay: float | Sequence[float] = 0.005,
        level_noise: float | None = None,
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
        level_wiring: str = "dealt",
        mixer_defaults: dict[str, dict[str, Any]] | None = None,
        prediction_cache: int = 0,
        prediction_gate: str | None = None,
        mixer_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            levels,
            level_layers,
            level_matrices,
            level_rank,
            level_rule,
            level_rate,
            level_decay,
            level_noise,
            format_version,
            prediction_cache,
            prediction_gate,
            **kwargs,
        )
        check_count("hidden_size", hidden_size)
        self.mixer = tuple(mixer) if isinstance(mixer, list) else mixer
        self.mixer_options = mixer_options or {}
        self.mixer_size = mixer_size
        self.backend = backend
        self.level_wiring = level_wiring
        self.chunk_size = chunk_size
        self.hidden = hidden
        self.window = window
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.intermediate_size = 32 * math.ceil(hidden_size / 12) if intermediate_size is None else intermediate_size
        self.tie_word_embeddings = tie_word_embeddings
        self.use_cache = use_cache
        self.bos_token_id = bos_token_id
        self.eos_token_id = eos_token_id
        self.pad_token_id = pad_token_id
        self.mixer_defaults = mixer_defaults or {}
        self.check()
        self.mixer_defaults = {
            name: option_defaults(name) | self.mixer_defaults.get(name, {}) for name in dict.fromkeys(self.mixers())
        }

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any], folder: str | Path) -> Self:
        return super().from_saved({"mixer_defaults": FIRST_DEFAULTS, **saved}, folder)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """As in transformers, whose `from_pretrained` comes this way."""
        return super().from_dict({"mixer_defaults": FIRST_DEFAULTS, **config_dict}, **kwargs)

    def check(self) -> None:
        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            check_count(name, getattr(self, name), MOST_LAYERS if name == "num_hidden_layers" else LARGEST_SIZE)
        for name in ("chunk_size", "hidden", "window", "mixer_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), LARGEST_SIZE)
        if self.memory_width % self.num_attention_heads:
            setting = "mixer_size" if self.mixer_size else "hidden_size"
            raise InputError(
                f"{setting} ({self.memory_width}) must be a multiple of num_attention_heads "
                f"({self.num_attention_heads})"
            )
        super().check()
        self._check_mixers()
        self._check_wiring()

    def _check_mixers(self) -> None:
        named = [self.mixer] if isinstance(self.mixer, str) else self.mixer
        if not (isinstance(named, list | tuple) and named and all(isinstance(name, str) for name in named)):
            raise InputError(f"mixer must be a name or a list of names, not {self.mixer!r}")
        if not isinstance(self.mixer_options, dict):
            raise InputError(f"mixer_options must be a dict, not {self.mixer_options!r}")
        defaults = self.mixer_defaults
        if not isinstance(defaults, dict) or not all(isinstance(options, dict) for options in defaults.values()):
            raise InputError(f"mixer_defaults must have a dict for each mixer, not {defaults!r}")
        if len(named) > self.num_hidden_layers:
            raise InputError(f"mixer lists {len(named)} layers, but num_hidden_layers is {self.num_hidden_layers}")
        if HOPE_ATTENTION in named and not self.levels:
            raise InputError(f"mixer {HOPE_ATTENTION!r} needs levels; without them it is 'attention'")
        for name, options in {} if isinstance(self.mixer, str) else self.mixer_options.items():
            if name not in named or not isinstance(options, dict):
                raise InputError(f"with a list of mixers, mixer_options has a dict for each of them, unlike {name!r}")
        with torch.device("meta"):
            for layer in range(len(named)):
                self.create_mixer(layer)

    def _check_wiring(self) -> None:
        check_choice("level_wiring", wiring := self.level_wiring, WIRINGS)
        if wiring != "dealt" and not 0 < len(self.levels) <= self.intermediate_size:
            raise InputError(f"level_wiring {wiring!r} needs from 1 to intermediate_size levels, not {self.levels}")
        if wiring == "nested" and len(set(self.levels)) < max(2, len(self.levels)):
            raise InputError(f"level_wiring 'nested' needs two or more levels, all different, not {self.levels}")

    @property
    def memory_width(self) -> int:
        return self.mixer_size or self.hidden_size

    @property
    def is_nested(self) -> bool:
        return self.level_wiring == "nested"

    def sites(self) -> list[Site]:
        if self.level_wiring == "dealt":
            return super().sites()
        places = product(self.adapted_layers(), range(len(self.levels)), self.level_matrices)
        return [Site((layer, f"parts.{level}.{matrix}"), level) for layer, level, matrix in places]

    def mixers(self) -> list[str]:
        """The registered name of each layer's memory."""
        return [
            "attention" if name == HOPE_ATTENTION else name
            for name in map(self._mixer_at, range(self.num_hidden_layers))
        ]

    def create_mixer(self, layer: int = 0, chunk_size: int | None = None) -> memory.Memory:
        """One block's memory, with another `chunk_size` if one is given."""
        mixer = self.mixers()[layer]
        common = {name: getattr(self, name) for name in ("chunk_size", "hidden", "window", "backend")}
        common = {name: value for name, value in common.items() if value is not None}
        own = self.mixer_options if isinstance(self.mixer, str) else self.mixer_options.get(self._mixer_at(layer), {})
        options = self._former_defaults(mixer) | common | own | ({"chunk_size": chunk_size} if chunk_size else {})
        try:
            return create_sized(mixer, self.hidden_size, self.mixer_size, self.num_attention_heads, options)
        except TypeError as error:
            raise InputError(f"mixer_options has a value of the wrong type: {error}") from error

    def _former_defaults(self, mixer: str) -> dict[str, Any]:
        """The recorded defaults that are no longer the memory's own."""
        current = option_defaults(mixer)
        recorded = self.mixer_defaults.get(mixer, {})
        return {option: value for option, value in recorded.items() if current.get(option, value) != value}

    def _mixer_at(self, layer: int) -> str:
        return self.mixer if isinstance(self.mixer, str) else self.mixer[layer % len(self.mixer)]
