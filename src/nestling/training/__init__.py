"""The outer loop, and training a language model with it."""

from nestling.training import processes
from nestling.training.graft_settings import GraftSettings
from nestling.training.grafting import GraftResult, train_graft
from nestling.training.loop import Diverged, Job, Loop
from nestling.training.run import TrainResult, train
from nestling.training.settings import PRESETS, LoopSettings, Settings

__all__ = [
    "PRESETS",
    "Diverged",
    "GraftResult",
    "GraftSettings",
    "Job",
    "Loop",
    "LoopSettings",
    "Settings",
    "TrainResult",
    "processes",
    "train",
    "train_graft",
]
