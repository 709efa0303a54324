"""The settings of a Nestling model."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nestling import memory
from nestling.errors import InputError
from nestling.models.level_config import FORMAT_VERSION, LevelConfig, check_count


class NestlingConfig(LevelConfig):
    """A stack of pre-norm blocks, each a memory and then a SwiGLU MLP that continuum levels may adapt.

    Args:
        mixer: one of `nestling.memory.names()`. It gets `chunk_size`, `hidden`, `window`, `backend` and
            `mixer_options`.
        intermediate_size: the MLP's width. By default 8/3 of `hidden_size`, rounded up to a multiple of 32.
        levels: see `LevelConfig`, also for the `level_` settings.
    """

    model_type = "nestling"
    defining = ("mixer", "mixer_options", "chunk_size", "window", "num_attention_heads", *LevelConfig.defining)
    __eq__ = LevelConfig.__eq__  # Otherwise transformers generates one that compares few of the settings.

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
            **kwargs,
        )
        check_count("hidden_size", hidden_size)
        self.mixer, self.mixer_options, self.backend = mixer, mixer_options or {}, backend
        self.chunk_size, self.hidden, self.window = chunk_size, hidden, window
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.num_hidden_layers, self.num_attention_heads = num_hidden_layers, num_attention_heads
        self.intermediate_size = 32 * math.ceil(hidden_size / 12) if intermediate_size is None else intermediate_size
        self.tie_word_embeddings, self.use_cache = tie_word_embeddings, use_cache
        self.bos_token_id, self.eos_token_id, self.pad_token_id = bos_token_id, eos_token_id, pad_token_id
        self.check()

    def check(self) -> None:
        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            check_count(name, getattr(self, name))
        for name in ("chunk_size", "hidden", "window"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads "
                f"({self.num_attention_heads})"
            )
        if not isinstance(self.mixer, str) or not isinstance(self.mixer_options, dict):
            raise InputError(f"mixer must be a name and mixer_options a dict: {self.mixer!r}, {self.mixer_options!r}")
        with torch.device("meta"):
            self.create_mixer()
        super().check()

    def create_mixer(self) -> memory.Memory:
        """One block's memory."""
        common = {name: getattr(self, name) for name in ("chunk_size", "hidden", "window", "backend")}
        return memory.create(self.mixer, self.hidden_size, self.num_attention_heads, **common | self.mixer_options)
