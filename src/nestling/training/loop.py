"""The one outer loop. It knows nothing of text: a `Job` supplies the losses."""

import json
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from nestling.errors import InputError
from nestling.training.checkpoint import load_checkpoint, save_checkpoint
from nestling.training.hardware import uses_bfloat16
from nestling.training.optimizers import create_optimizers
from nestling.training.settings import LoopSettings

Progress = Callable[[str, float], None]
"""Told what is going on, and the share of it that is done."""


class Diverged(InputError):
    """Training reached a value that is not finite. The last good checkpoint is untouched."""


class Job(Protocol):
    """What the loop trains. Each step has `accumulate` parts, and its data must depend on `step` and `part` alone."""

    def loss(self, model: nn.Module, step: int, part: int) -> tuple[Tensor, int]:
        """This part's share of the step's loss, and how many tokens it scored."""

    def release(self, part: int) -> None:
        """Cut whatever the part carries to the next step from its graph. Called after its backward pass."""

    def validate(self, model: nn.Module) -> dict[str, float]:
        """Scores on held-out data."""

    def state_dict(self) -> dict[str, Tensor]:
        """Whatever is carried between steps."""

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `state_dict`."""


@dataclass
class Position:
    """How far a run has come. `seconds` counts validation and saving too, and `step_seconds` does not."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0
    log_bytes: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    finished: bool = False


def schedule(done: float, warmup: float, decay: float) -> float:
    """The learning rate's factor when a share `done` of the run is over: a linear rise, a plateau, a linear fall."""
    return min(1.0, done / warmup if warmup else 1.0, max(1 - done, 0.0) / decay if decay else 1.0)


class Loop:
    """Trains `model`, which is on its device already, going on from `checkpoint` if that file exists."""

    def __init__(self, model: nn.Module, job: Job, settings: LoopSettings, checkpoint: Path, log: Path) -> None:
        self.model, self.job, self.settings, self.checkpoint, self.log = model, job, settings, checkpoint, log
        self.device = next(model.parameters()).device
        self.optimizers = create_optimizers(model, settings.optimizer, settings.lr, settings.weight_decay)
        self.position = Position()
        if checkpoint.exists():
            carried, header = load_checkpoint(checkpoint, model, self.optimizers)
            job.load_state_dict(carried)
            self.position = Position(**header["position"])
        # Accelerate fixes its device and precision for the whole process, so those two are chosen here, for each run.
        self.accelerator = Accelerator(device_placement=False)
        self.wrapped, *self.optimizers = self.accelerator.prepare(model, *self.optimizers)

    def run(self, progress: Progress) -> Position:
        """Train to the end. Ctrl-C or SIGTERM finishes the step, saves, and raises `KeyboardInterrupt`."""
        position, settings = self.position, self.settings
        started = perf_counter() - position.seconds
        with self.log.open("ab") as log, _deferred_interrupts() as interrupted:
            log.truncate(min(position.log_bytes, log.tell()))  # steps after the checkpoint will be taken again
            while not position.finished:
                record = self._step()
                position.seconds = perf_counter() - started
                position.finished = self._share_done(position.step) >= 1
                if position.finished or position.step % settings.valid_every == 0:
                    record |= self._validate()
                log.write(json.dumps(record | {"seconds": position.seconds}).encode() + b"\n")
                log.flush()
                position.log_bytes = log.tell()
                progress(self._describe(record), min(self._share_done(position.step), 1.0))
                stopping = interrupted.is_set()
                if stopping or position.finished or position.step % settings.save_every == 0:
                    self._save()
                if stopping:
                    raise KeyboardInterrupt
        return position

    def _share_done(self, step: float) -> float:
        steps, minutes = self.settings.steps, self.settings.minutes
        return max(step / steps if steps else 0.0, self.position.seconds / (60 * minutes) if minutes else 0.0)

    def _step(self) -> dict[str, Any]:
        position, settings = self.position, self.settings
        started = perf_counter()
        torch.manual_seed(hash((settings.seed, position.step)))  # dropout repeats after a resume, with no saved state
        loss, tokens = self._accumulate_gradients()
        norm = float(self.accelerator.clip_grad_norm_(self.wrapped.parameters(), settings.clip))
        self._require_finite({"loss": loss, "gradient": norm}, position.step + 1)
        lr = settings.lr * schedule(self._share_done(position.step + 0.5), settings.warmup, settings.decay)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        position.step += 1
        position.tokens += tokens
        position.step_seconds += perf_counter() - started
        return {"step": position.step, "tokens": position.tokens, "loss": loss, "lr": lr, "gradient_norm": norm}

    def _accumulate_gradients(self) -> tuple[float, int]:
        self.wrapped.train()
        loss, tokens, parts = torch.zeros((), device=self.device), 0, self.settings.accumulate
        for part in range(parts):
            with self.accelerator.no_sync(self.wrapped) if part < parts - 1 else nullcontext():
                with self._autocast():
                    share, count = self.job.loss(self.wrapped, self.position.step, part)
                self.accelerator.backward(share)
            self.job.release(part)
            loss, tokens = loss + share.detach(), tokens + count
        return float(loss), tokens

    def _validate(self) -> dict[str, float]:
        self.model.eval()
        with torch.no_grad(), self._autocast():
            scores = self.job.validate(self.model)
        self._require_finite(scores, self.position.step)
        self.position.scores = scores
        return scores

    def _save(self) -> None:
        largest = torch.stack(
            [parameter.detach().abs().max() for parameter in self.model.parameters() if parameter.requires_grad]
        ).max()
        self._require_finite({"largest weight": float(largest)}, self.position.step)
        header = {"position": asdict(self.position), "settings": asdict(self.settings)}
        save_checkpoint(self.checkpoint, self.model, self.optimizers, self.job.state_dict(), header)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, uses_bfloat16(self.settings.precision, self.device))

    def _require_finite(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                kept = (
                    f"The last good checkpoint is {self.checkpoint}"
                    if self.checkpoint.exists()
                    else "No checkpoint was saved"
                )
                raise Diverged(
                    f"training diverged: non-finite {name} ({value}) at step {step}.\n"
                    f"{kept}; go on with --resume and an --lr below {self.settings.lr}."
                )

    def _describe(self, record: Mapping[str, Any]) -> str:
        speed = self.position.tokens / self.position.step_seconds
        return f"step {record['step']}, loss {record['loss']:.3f}, {speed:,.0f} tokens/s"


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Note a request to stop instead of breaking into a step. A second request breaks in."""
    interrupted = threading.Event()

    def note(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
