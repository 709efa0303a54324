"""One run of the lab: a task, an arm, a budget and a seed."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch

from nestling import memory
from nestling.errors import InputError
from nestling.lab.arms import create_arm, memory_name
from nestling.lab.cells import Cell
from nestling.lab.model import LabModel
from nestling.lab.probes import Probe, create_task
from nestling.ops.backends import check_backend
from nestling.ops.machine import choose_device, free_bytes
from nestling.training.config_file import check_keys, check_types
from nestling.training.curricula import Curriculum

TASK_SETTINGS = ("pairs", "length", "queries", "depth", "vocabulary", "shuffled")
_LARGEST = {"width": 4096, "mixer_size": 4096, "layers": 64}
_KEPT_PER_WIDTH = 8  # activations of a block for each token, at least


@dataclass(frozen=True, kw_only=True)
class Trial:
    """docs/lab.md describes each setting. Make one with `Trial.of`, which fills in the task's published budget."""

    task: str
    arm: str
    pairs: int | None = None
    length: int | None = None
    queries: int | None = None
    depth: int | None = None
    vocabulary: int | None = None
    shuffled: bool | None = None
    curriculum: str = "none"
    width: int
    layers: int
    mixer_size: int | None = None
    heads: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    causal: bool = False
    add_conv: bool = False
    plain_model: bool | None = None
    forgetting: float | None = None
    steps: int
    batch_size: int
    lr: float = 1e-3
    weight_decay: float = 0.01
    examples: int | None = None
    stop_at: float | None = None
    test_examples: int = 2048
    seed: int = 0
    backend: str = "auto"
    device: str | None = None

    @classmethod
    def of(cls, **settings: Any) -> "Trial":
        """Create a trial, checking everything that can be checked before training."""
        given = {name: value for name, value in settings.items() if value is not None}
        check_keys(given, [one.name for one in fields(cls)], "the lab")
        for name in ("task", "arm"):
            if not isinstance(given.get(name), str):
                raise InputError(f"a run needs the name of its {name}")
        task = create_task(given["task"], **{name: given.get(name) for name in TASK_SETTINGS})
        trial = cls(**task.budget | given)
        trial._check(task)
        # One run has one spelling, so that sweeps share it.
        return replace(trial, **asdict(task), causal=trial.causal or task.causal)

    def _check(self, task: Probe) -> None:
        check_types(self)
        check_backend(self.backend)
        for name in (
            "width",
            "mixer_size",
            "layers",
            "heads",
            "steps",
            "batch_size",
            "lr",
            "examples",
            "test_examples",
        ):
            value = getattr(self, name)
            if value is not None and not 0 < value <= _LARGEST.get(name, 1e9):
                raise InputError(f"{name} must be above 0 and at most {_LARGEST.get(name, 1e9):,.0f}, not {value}")
        if not (0 < (self.forgetting or 0.5) < 1 and self.forgetting != 0 and 0 < (self.stop_at or 1) <= 1):
            raise InputError(
                f"forgetting and stop_at must be between 0 and 1, not {self.forgetting} and {self.stop_at}"
            )
        if self.width % 2 or not 0 <= self.weight_decay < math.inf or self.seed < 0:
            raise InputError("width must be even, and weight_decay and seed cannot be negative")
        Curriculum(self.curriculum, task.largest_gap, self.steps)
        if self.curriculum != "none" and (not task.largest_gap or self.examples):
            reason = "a fixed set of examples" if task.largest_gap else f"the task {self.task!r}, which has no gap"
            raise InputError(f"curriculum {self.curriculum!r} cannot go with {reason}")
        self._check_memory(task)

    def _check_memory(self, task: Probe) -> None:
        with torch.device("meta"):
            parameters = sum(weight.numel() for weight in self.create_model().parameters())
        length = task.shape[1]
        activations = self.batch_size * length * self.layers * _KEPT_PER_WIDTH * self.width
        example_bytes = 16 * length * (self.examples or 0)  # inputs and targets, in int64
        needed = 4 * activations + example_bytes + 16 * parameters  # weights, gradients and AdamW's moments
        free = free_bytes(choose_device(self.device or "auto"))
        if needed > free:
            raise InputError(f"this run needs at least {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free")

    def create_task(self) -> Probe:
        return create_task(self.task, **{name: getattr(self, name) for name in TASK_SETTINGS})

    def create_model(self) -> LabModel:
        """The untrained model, from torch's current random state."""
        task = self.create_task()
        causal = self.causal or task.causal
        arm = create_arm(
            self.arm, self.width, self.heads, causal, self.add_conv, self.options, self.backend, self.mixer_size
        )
        try:
            model = LabModel(task, self.width, self.layers, arm.block, arm.positions, bool(self.plain_model))
        except TypeError as error:
            raise InputError(f"options has a value of the wrong type: {error}") from error
        if self.forgetting is not None:
            started = [cell.start_decay(self.forgetting) for cell in model.modules() if isinstance(cell, Cell)]
            if not any(started):
                raise InputError(f"forgetting cannot go with the arm {self.arm!r}, which has no decay to set")
        return model

    def terms(self) -> dict[str, Any]:
        """Return everything that decides the result, as JSON."""
        name = memory_name(self.arm)
        settings = {key: value for key, value in asdict(self).items() if value is not None}
        return {"trial": settings, "code": memory.source_digest(name) if name else ""}
