"""Training a model's weights by gradient descent, with logs and checkpoints. A `Job` supplies the losses."""

import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nestling.errors import InputError
from nestling.progress import Progress
from nestling.training import processes
from nestling.training.checkpoint import load_checkpoint, save_checkpoint
from nestling.training.metrics_log import open_metrics_log
from nestling.training.optimizers import create_optimizers
from nestling.training.processes import uses_bfloat16, uses_fsdp
from nestling.training.settings import LoopSettings
from nestling.training.steps import Budget, Position, run_steps


class Diverged(InputError):
    """Training reached a value that is not finite. The last good checkpoint is untouched."""


class Job(Protocol):
    """What the loop trains. Each step has `accumulate` parts, and its data must depend on `step`, `part` and its
    `state_dict` alone. A job may also have `counts()`, tensors that are summed over the processes and logged;
    `is_done()`, which ends the run early; and `reach(share)`, which is told between steps how much of the run is over.
    """

    def loss(self, model: nn.Module, step: int, part: int) -> tuple[Tensor, int]:
        """Return this part's contribution to the process's loss, and the number of tokens that it scored."""

    def release(self, part: int) -> None:
        """Detach the state that this part carries to the next step. It is called after the part's backward pass."""

    def validate(self, model: nn.Module) -> dict[str, float]:
        """Scores on held-out data."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state that is carried between steps, for the checkpoint."""

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `state_dict`."""


def schedule(done: float, warmup: float, decay: float) -> float:
    """The learning rate's factor when a share `done` of the run is over: linear warmup, a plateau, linear decay."""
    return min(1.0, done / warmup if warmup else 1.0, max(1 - done, 0.0) / decay if decay else 1.0)


class Loop:
    """Trains `model`, which must already be on its device. It resumes from `checkpoint` if that file exists.

    Among several processes the losses are averaged, and each makes `passes` forward passes in a step.
    `optimizers`, and the `rate_factor` of each step from 0, replace those that the settings describe. A group
    with an `lr_share` trains at that multiple of the rate. A gradient whose norm is not below `exploded_norm` counts
    as zero, because its direction is noise.
    """

    def __init__(
        self,
        model: nn.Module,
        job: Job,
        settings: LoopSettings,
        checkpoint: Path,
        log: Path,
        passes: int | None = None,
        optimizers: list[Optimizer] | None = None,
        rate_factor: Callable[[int], float] | None = None,
        exploded_norm: float | None = None,
    ) -> None:
        self.model = model
        self.job = job
        self.settings = settings
        self.checkpoint = checkpoint
        self.log = log
        self.exploded_norm = exploded_norm
        self.device = next(model.parameters()).device
        self.passes = passes or settings.accumulate
        self.is_sharded = uses_fsdp(settings.sharding)
        self.position = Position()
        self.budget = Budget(settings.steps, settings.minutes)
        processes.connect(self.device)
        if self.is_sharded:  # Not through Accelerate, which skips FSDP on a CPU and knows nothing of the levels.
            processes.shard(model, self.device)
        self.rate_factor = rate_factor or (
            lambda step: schedule(
                self.budget.share_used(step + 0.5, self.position.seconds), settings.warmup, settings.decay
            )
        )
        self.optimizers = optimizers or create_optimizers(
            model, settings.optimizer, settings.lr, settings.weight_decay, settings.precision
        )
        if checkpoint.exists():
            with load_checkpoint(checkpoint, model, self.optimizers) as (job_state, header):
                job.load_state_dict(job_state)
            self.position = Position(**header["position"])
        self.wrapped = model
        if processes.count() > 1 and not self.is_sharded:
            accelerator = Accelerator(device_placement=False, cpu=self.device.type == "cpu", mixed_precision="no")
            self.wrapped = accelerator.prepare(model)

    def run(self, progress: Progress) -> Position:
        """Train to the end. Ctrl-C or SIGTERM finishes the step, saves, and raises `KeyboardInterrupt`."""
        position = self.position
        settings = self.settings
        record: dict[str, Any] = {}
        interrupts = 0.0

        def step(position: Position) -> str:
            nonlocal record
            record = self._step()
            return self._describe(record)

        def agree_on_time(own_seconds: float) -> float:
            nonlocal interrupts
            seconds, interrupts = self._totals(own_seconds, interrupted.is_set())
            return seconds / processes.count()

        def after_step() -> None:
            self._tell_share()
            scores = self._validate() if position.finished or position.step % settings.valid_every == 0 else {}
            position.log_bytes = log(record | scores | {"seconds": position.seconds})
            # A single process need not wait a step to act on an interrupt that came during validation.
            is_stopping = interrupts or (processes.count() == 1 and interrupted.is_set())
            if is_stopping or position.finished or position.step % settings.save_every == 0:
                self._save()
            if is_stopping:
                raise KeyboardInterrupt

        self._tell_share()
        is_done = getattr(self.job, "is_done", lambda: False)
        with (
            # Steps after the checkpoint will be taken again, so the log drops them.
            open_metrics_log(self.log, position.log_bytes, settings.tracker) as log,
            _deferred_interrupts() as interrupted,
        ):
            run_steps(step, position, self.budget, progress, is_done, after_step, agree_on_time)
        return position

    def _tell_share(self) -> None:
        if hasattr(self.job, "reach"):
            self.job.reach(self.budget.share_used(self.position.step, self.position.seconds))

    def _totals(self, *values: float) -> list[float]:
        if processes.count() == 1:
            return list(values)
        return processes.total(torch.tensor(values, dtype=torch.float64, device=self.device)).tolist()

    def _step(self) -> dict[str, Any]:
        position = self.position
        settings = self.settings
        started = perf_counter()
        self._seed(hash((settings.seed, position.step)))  # dropout repeats after a resume, with no saved state
        loss, tokens = self._accumulate_gradients()
        norm = self._clip_gradients()
        self._require_finite({"loss": loss, "gradient": norm}, position.step + 1)
        lr = settings.lr * self.rate_factor(position.step)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("lr_share", 1.0)
            optimizer.step()
            optimizer.zero_grad()
        position.tokens += tokens
        position.step_seconds += perf_counter() - started
        record = {"step": position.step + 1, "tokens": position.tokens, "loss": loss, "lr": lr, "gradient_norm": norm}
        counts = self.job.counts() if hasattr(self.job, "counts") else {}
        return record | {name: processes.total(count).tolist() for name, count in counts.items()}

    def _seed(self, seed: int) -> None:
        """`torch.manual_seed` records a traceback for each kind of accelerator, which slows a small model's steps."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _clip_gradients(self) -> float:
        """Return the gradient's norm before clipping, or 0 if it was dropped."""
        weights = list(self.model.parameters())
        norm = float(processes.whole(nn.utils.clip_grad_norm_(weights, self.settings.clip, foreach=True)))
        if self.exploded_norm is None or norm < self.exploded_norm:
            return norm
        self.model.zero_grad(set_to_none=False)
        return 0.0

    def _accumulate_gradients(self) -> tuple[float, int]:
        """Run the forward and backward passes of one step. Return the mean loss and the tokens of all processes."""
        self.wrapped.train()
        loss = torch.zeros((), device=self.device)
        tokens = 0
        for part in range(self.passes):
            with self._gradient_sync(enabled=part == self.passes - 1):
                with self._autocast():
                    part_loss, part_tokens = self.job.loss(self.wrapped, self.position.step, part)
                part_loss.backward()
            self.job.release(part)
            loss = loss + part_loss.detach()
            tokens += part_tokens
        total_loss, total_tokens = self._totals(float(loss), tokens)
        return total_loss / processes.count(), int(total_tokens)

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        """DDP only needs to average the gradients after the last pass of a step."""
        if isinstance(self.wrapped, DistributedDataParallel) and not enabled:
            return self.wrapped.no_sync()
        return nullcontext()

    def _validate(self) -> dict[str, float]:
        self.model.eval()
        with torch.no_grad(), self._autocast():
            scores = self.job.validate(self.model)
        if self.is_sharded:  # With no backward pass, the weights would stay gathered.
            cast(Any, self.model).reshard()
        self._require_finite(scores, self.position.step)
        self.position.scores = scores
        return scores

    def _save(self) -> None:
        weights = [processes.own_part(weight.detach()) for weight in self.model.parameters() if weight.requires_grad]
        (largest,) = self._totals(float(torch.stack([x.abs().max() for x in weights if x.numel()]).max()))
        self._require_finite({"largest weight": largest}, self.position.step)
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
    """Record SIGINT or SIGTERM so that the step can finish. A second signal interrupts at once."""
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
