"""The outer loop, and training a language model with it."""

from nestling.training.loop import Diverged, Job, Loop
from nestling.training.run import TrainResult, train
from nestling.training.settings import PRESETS, LoopSettings, Settings

__all__ = ["PRESETS", "Diverged", "Job", "Loop", "LoopSettings", "Settings", "TrainResult", "train"]
