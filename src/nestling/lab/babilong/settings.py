"""The settings of a run on BABILong: the defaults of each task and mixer, and the curriculum of lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nestling import memory
from nestling.errors import check_choice
from nestling.lab.babilong.stories import TASKS
from nestling.training.config_file import merged
from nestling.training.curricula import LengthRange
from nestling.training.settings import ModelSettings

SHORTEST = 64
LONGEST = 1 << 20
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "window": 256,
    # Few words are ever answers. A tied head would push the embeddings of all the others together, names included.
    "tie_word_embeddings": False,
}
# An object is found by way of its holder, which takes one layer for each step.
_TWO_STEPS = {"lr": 4e-3, "config": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}}
# A short story is soon learned. Only long examples then show the small writes that add up over millions of tokens.
_SHORT_STORIES: dict[str, Any] = {"story_length": 256, "length": 65_536}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "qa1": {"steps": 3000, "long_share": 0.5, "config": {"num_attention_heads": 1}} | _SHORT_STORIES,
    "qa2": {"steps": 20_000} | _TWO_STEPS,
    "qa3": {"steps": 10_000} | _TWO_STEPS,
    "qa4": {
        "steps": 7000,
        "long_share": 0.2,
        "story_length": 128,
        "length": 65_536,
        "config": {"num_hidden_layers": 2},
    },
    "qa5": {"steps": 4000} | _SHORT_STORIES,
}
CONV_SIZE = 8
"""One write has to see a fact's name and its place, which span six tokens in "Mary went back to the kitchen"."""

# A fact is told once, so one write has to store it. The curriculum starts short, where strong writes are safe.
_STRONG_WRITES: dict[str, dict[str, Any]] = {"hope": {"start_rates": [0.5, 0.1]}, "titans": {"max_rate": 1.0}}
_FORGETTING = 1e-7
_MAMBA_FORGETTING = 1e-3  # Mamba-2 can replace a fact only by forgetting it.
_FEW_FACTS_LENGTH = 128
_SHORTEST_LATE_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class BabilongSettings(ModelSettings):
    """The settings of a run on BABILong. docs/lab.md describes each."""

    task: str = "qa1"
    levels: tuple[int, ...] = ()
    vocab_size: int = 512
    length: int = 16_384
    story_length: int = 1024
    long_share: float = 0.3
    batch_tokens: int = 1024
    batch_size: int = 1
    forgetting: float | None = None
    lookalikes: float = 0.5
    decoys: float = 0.5
    lr: float = 7e-3
    warmup: float = 0.02
    decay: float = 0.3
    weight_decay: float = 0.0
    precision: str = "float32"
    valid_every: int = 100_000
    save_every: int = 500

    @classmethod
    def of(cls, **options: Any) -> "BabilongSettings":
        """The task's defaults, changed by `options`."""
        task = options.get("task", cls.task)
        check_choice("--task", task, TASKS)
        budget = {"steps": None} if "minutes" in options else {}
        settings = cls(**merged(TASK_DEFAULTS[task] | budget, options))
        defaults = SHAPE | {"mixer_options": _mixer_options(settings.mixer)}
        return replace(settings, config=merged(defaults, settings.config))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--task", self.task, TASKS)
        self._check_between("length", SHORTEST, LONGEST)
        self._check_between("story_length", _FEW_FACTS_LENGTH, LONGEST)
        self._check_between("long_share", 0, 1)
        self._check_between("batch_tokens", 1, LONGEST)
        self._check_between("batch_size", 1, LONGEST)
        self._check_positive("forgetting")
        if self.forgetting is not None:
            self._check_between("forgetting", 0, 0.5)
        self._check_between("lookalikes", 0, 1)
        self._check_between("decoys", 0, 1)

    def curriculum(self) -> list[LengthRange]:
        """First a few facts, then whole stories, and only then long gaps between the facts.

        Short examples never stop, because they teach the task at far less cost.
        """
        few_facts = min(_FEW_FACTS_LENGTH, self.length)
        story = min(self.story_length, self.length)
        part_of_story = max(story // 4, SHORTEST)
        short_share = 1 - self.long_share
        return [
            LengthRange(short_share / 7, SHORTEST, few_facts),
            LengthRange(short_share / 2, part_of_story, story),
            LengthRange(short_share, part_of_story, story),
            LengthRange(1 - self.long_share / 2, min(_SHORTEST_LATE_LENGTH, self.length), self.length),
        ]

    def forgetting_of(self, mixer: str) -> float:
        """The share of its state that a layer of `mixer` forgets at each token when training starts."""
        return self.forgetting or (_MAMBA_FORGETTING if mixer == "mamba2" else _FORGETTING)

    def rows(self, length: int) -> int:
        """The rows of a batch, which are more while they are short."""
        return max(self.batch_size, self.batch_tokens // length)


def _mixer_options(mixer: str | Sequence[str]) -> dict[str, Any]:
    """The options that differ from each memory's defaults. Every convolution gets `CONV_SIZE`."""
    if not isinstance(mixer, str):
        return {name: _mixer_options(name) for name in mixer}
    has_convolution = mixer in memory.names() and "conv_size" in memory.option_names(mixer)
    return _STRONG_WRITES.get(mixer, {}) | ({"conv_size": CONV_SIZE} if has_convolution else {})
