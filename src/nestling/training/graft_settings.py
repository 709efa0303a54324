"""What the training of a graft can be told."""

from dataclasses import dataclass, field
from typing import Any

from nestling.data.curricula import CURRICULA
from nestling.errors import check_choice
from nestling.training.settings import LoopSettings

MAX_GAP = 1 << 18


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
