"""The settings of a training run, and the presets."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from nestling.data.tokenizer import MIN_VOCAB_SIZE
from nestling.errors import InputError, check_choice
from nestling.ops import BACKENDS, PRECISIONS
from nestling.training.config_file import check_types
from nestling.training.curricula import CURRICULA

OPTIMIZERS = ("adamw", "muon", "m3", "m3_printed", "delta_momentum", "preconditioned_momentum", "deep_momentum", "dgd")
MAX_GAP = 1 << 18
_BLOCK_WITHOUT_LEVELS = 64


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """The settings of the outer loop, whatever it trains. docs/training.md describes each."""

    steps: int | None = None
    minutes: float | None = None
    accumulate: int = 1
    optimizer: str = "adamw"
    lr: float = 3e-3
    warmup: float = 0.05
    decay: float = 0.6
    weight_decay: float = 0.1
    clip: float = 1.0
    seed: int = 0
    valid_every: int = 1000
    save_every: int = 1000
    precision: str = "auto"
    device: str = "auto"
    sharding: str | None = None
    tracker: str | None = None

    def __post_init__(self) -> None:
        check_types(self)
        if self.steps is None and self.minutes is None:
            raise InputError("give --steps or --minutes")
        self._check_positive("steps", "minutes", "accumulate", "lr", "clip", "valid_every", "save_every")
        self._check_between("warmup", 0, 1)
        self._check_between("decay", 0, 1)
        self._check_between("weight_decay", 0, 100)
        self._check_between("seed", 0, 2**32 - 1)
        check_choice("--optimizer", self.optimizer, OPTIMIZERS)
        check_choice("--precision", self.precision, PRECISIONS)
        check_choice("--sharding", self.sharding or "ddp", ("ddp", "fsdp"))

    def _check_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{flag(name)} must be a number above 0, not {value}")

    def _check_between(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if not low <= value <= high:
            raise InputError(f"{flag(name)} must be between {low} and {high}, not {value}")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LoopSettings):
    """The settings of a run that makes a new model. `config` holds further arguments of `NestlingConfig`."""

    mixer: str | tuple[str, ...] = "hope"
    levels: tuple[int, ...] = (256, 1024)
    config: dict[str, Any] = field(default_factory=dict)
    backend: str = "auto"
    vocab_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "levels", tuple(self.levels))
        self._check_between("vocab_size", MIN_VOCAB_SIZE, 2**20)
        check_choice("--backend", self.backend, BACKENDS)
        if any(level < 1 for level in self.levels):
            raise InputError(f"--levels must be above 0, not {self.levels}")


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    """The settings of a language model's run. `config` holds further arguments of `NestlingConfig`."""

    preset: str
    start_from: str | None = None
    dataset: str | None = None
    checkpointing: bool = False
    tokenizer: str | None = None
    batch_size: int
    length: int
    span: int | None = None
    valid_share: float = 0.05
    valid_tokens: int = 65_536
    chunk_schedule: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("batch_size", "length", "span", "valid_share", "valid_tokens")
        self._check_between("valid_share", 0, 0.5)
        if self.length % self.block:
            raise InputError(f"--length ({self.length}) must be a multiple of the first of --levels ({self.block})")

    @property
    def block(self) -> int:
        """Resets fall on multiples of this, where the fastest level's chunks end."""
        return self.levels[0] if self.levels else math.gcd(self.length, _BLOCK_WITHOUT_LEVELS)

    @classmethod
    def from_preset(cls, preset: str = "tiny", **options: Any) -> "Settings":
        """A preset, changed by `options`."""
        check_choice("--preset", preset, PRESETS)
        if "tokenizer" in options and "vocab_size" in options:
            raise InputError("--vocab-size cannot go with --tokenizer, which has its own vocabulary")
        values = dict(PRESETS[preset])
        if "minutes" in options:
            values["steps"] = None
        levels = options.get("levels")
        if levels and isinstance(levels, list | tuple) and type(levels[0]) is int and levels[0] > 0:
            values["length"] += -values["length"] % levels[0]
        if not isinstance(options.get("config", {}), dict):
            raise InputError(f"config must be a table of the model's settings, not {options['config']!r}")
        config = values["config"] | options.get("config", {})
        return cls(preset=preset, **values | options | {"config": config})


@dataclass(frozen=True, kw_only=True)
class GraftSettings(LoopSettings):
    """`base` names the pretrained model, and `config` holds the arguments of `graft`. docs/grafting.md has the rest."""

    base: str
    config: dict[str, Any] = field(default_factory=dict)
    steps: int | None = 1200
    lr: float = 5e-3
    weight_decay: float = 0.0
    valid_every: int = 200
    save_every: int = 100
    curriculum: str = "gated"
    max_gap: int = 20_000
    distillation: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_between("max_gap", 1, MAX_GAP)
        self._check_between("distillation", 0, 1000)
        check_choice("--curriculum", self.curriculum, CURRICULA)


def check_options(options: Collection[str], kind: type[LoopSettings]) -> None:
    """Refuse an option that is not a field of `kind`."""
    unknown = set(options) - {setting.name for setting in fields(kind)}
    if unknown:
        raise InputError(f"there is no training setting {min(unknown)!r}")


def flag(name: str) -> str:
    """A setting as the command line spells it."""
    return "--from" if name == "start_from" else "--" + name.replace("_", "-")


def _shape(width: int, layers: int, heads: int) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}


def _large(config: dict[str, Any], lr: float, tokens: float) -> dict[str, Any]:
    """A preset with the papers' vocabulary and sequence length.

    Its batch is an eighth of theirs, because every row keeps a cache on the device. Its MLPs are 7/3 of its width,
    which with Hope's projections gives the size in its name.
    """
    config = config | {"intermediate_size": 32 * math.ceil(7 * config["hidden_size"] / 96)}
    batch = {"batch_size": 1, "accumulate": 16, "length": 4096}
    steps = round(tokens / math.prod(batch.values()))
    return batch | {"config": config, "vocab_size": 32_000, "lr": lr, "steps": steps, "valid_tokens": 262_144}


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "config": _shape(64, 2, 2),
        "levels": (64, 256),
        "vocab_size": 1024,
        "batch_size": 8,
        "length": 128,
        "lr": 6e-3,
        "steps": 300,
        "valid_tokens": 16_384,
        "valid_every": 100,
        "save_every": 100,
    },
    "small": {
        "config": _shape(192, 3, 6),
        "vocab_size": 4096,
        "batch_size": 8,
        "length": 512,
        "lr": 5e-3,
        "steps": 1200,
        "valid_every": 300,
        "save_every": 100,
    },
    "125m": _large(_shape(768, 13, 12), lr=6e-4, tokens=2.5e9),
    "340m": _large(_shape(1024, 23, 16), lr=4e-4, tokens=10e9),
    "760m": _large(_shape(1536, 24, 24), lr=4e-4, tokens=30e9),
    "1.3b": _large(_shape(2048, 24, 32), lr=4e-4, tokens=100e9),
}
