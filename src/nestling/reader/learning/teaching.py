"""Teaching the continuum levels from answers, with any batches and passes.

The fastest level steps at every batch, and each slower one as much more rarely as its chunks are longer (71).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nestling.errors import InputError, RunFailed
from nestling.host import check_fits
from nestling.models import StreamingModel
from nestling.models.level_config import check_count
from nestling.models.levels import LevelState, Pairs, Place, Site, Tap, widen
from nestling.models.stack import Stack
from nestling.reader.learning.examples import (
    Batch,
    Example,
    Passes,
    answer_losses,
    by_length,
    shuffled_batches,
    upper_hidden,
)
from nestling.reader.learning.taught import Taught

Progress = Callable[[str, float], None]
RATES = {"least_squares": 0.5, "gradient": 3e-4}
_DAMPING = 0.05
_LONGEST_STEP = 0.05  # as a share of the trained matrix's norm
_STEP_TOKENS = 4096  # A batch with more goes through the model in parts.


@dataclass(frozen=True, kw_only=True)
class Teaching:
    """How the levels are taught. docs/learning.md describes each setting."""

    rule: str = "least_squares"
    rate: float | None = None
    epochs: int = 2
    batch_size: int = 8
    depth: int = 6
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "depth"):
            check_count(name, getattr(self, name))
        if self.rate is not None and not 0 < self.rate <= 10:
            raise InputError(f"rate must be above 0 and at most 10, not {self.rate}")

    def layers(self, model: StreamingModel) -> list[int]:
        """The highest `depth` of the adapted layers."""
        if not model.config.levels:
            raise InputError("this model has no continuum levels to teach")
        return model.config.adapted_layers()[-self.depth :]


class Part(NamedTuple):
    """A batch, and its loss as a function of the head's inputs [B,T,D]."""

    batch: Batch
    loss: Callable[[Tensor], Tensor]


def answer_parts(stack: Stack, batches: Sequence[Batch]) -> list[Part]:
    """The mean loss of all the batches' scored tokens."""
    count = sum(len(batch.targets) for batch in batches)
    return [
        Part(x, partial(lambda batch, hidden: answer_losses(stack, batch, hidden).sum() / count, x)) for x in batches
    ]


class Teacher:
    """Steps copies of what was `taught`. It works within `lesson`, while the model's matrices hold them."""

    def __init__(self, model: StreamingModel, taught: Taught, teaching: Teaching, together: bool = False) -> None:
        """With `together`, every level steps at every batch."""
        config, layers = model.config, teaching.layers(model)
        self.model, self.stack, self.taught, self.teaching = model, Stack(model), taught, teaching
        self.sites = [site for site in config.sites() if site.place[0] in layers]
        self.periods = [1 if together else chunk // config.levels[0] for chunk in config.levels]
        self.rate, self.steps = teaching.rate or RATES[teaching.rule], 0
        self.trained = {site.place: self.stack.matrix(site.place).weight.data for site in self.sites}
        self.norms = {place: weight.float().norm() for place, weight in self.trained.items()}
        shapes = {
            place: (len(x), min(x.shape[1], config.level_rank or x.shape[1])) for place, x in self.trained.items()
        }
        squares = 3 * (teaching.rule == "least_squares")
        needed = sum(4 * columns * (6 * rows + squares * columns) for rows, columns in shapes.values())
        check_fits(needed, f"teaching {len(layers)} layers", "choose a smaller depth, or a level_rank such as 256")
        self.changes = {
            place: taught.changes.get(place, torch.zeros(shape, device=model.device)).float().clone()
            for place, shape in shapes.items()
        }
        self.pending = {site: torch.zeros_like(self.changes[site.place]) for site in self.sites}
        self.moments: dict[Place, Tensor] = {}
        self.inverses: dict[Place, Tensor] = {}
        self.adams = {site: torch.optim.Adam([self.changes[site.place]], fused=True) for site in self.sites}

    @property
    def result(self) -> Taught:
        old = self.taught.moments
        moments = {place: new + old[place] if place in old else new for place, new in self.moments.items()}
        return replace(self.taught, changes={**self.taught.changes, **self.changes}, moments={**old, **moments})

    @contextmanager
    def lesson(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), self.result.applied(self.model):
            yield

    def observe(self, batch: Batch) -> None:
        """Add a batch's inputs to the moments, which `invert` then turns into the least-squares rule's gains."""
        upper_hidden(self.stack, batch, taps := self._taps())
        for place, tap in taps.items():
            x = tap.release()[0][batch.mask].float()
            self.moments.setdefault(place, x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.T, x)

    def invert(self) -> None:
        moments = self.result.moments
        for place in self.trained:
            total = moments[place].to(torch.float64, copy=True)
            total.diagonal().add_(_DAMPING * total.diagonal().median() + 1e-6 * total.diagonal().mean() + 1e-12)
            self.inverses[place] = torch.cholesky_inverse(torch.linalg.cholesky(total)).float()

    def step(self, parts: Sequence[Part], share: float, is_last: bool) -> float:
        """Learn from the sum of some losses, at this `share` of the rate. Returns that sum."""
        loss, found = 0.0, []
        for batch, loss_of in parts:
            with torch.enable_grad():
                part = loss_of(upper_hidden(self.stack, batch, taps := self._taps()))
            inputs, outputs = zip(*(tap.release() for tap in taps.values()), strict=True)
            errors = torch.autograd.grad(part, outputs)
            found.append(
                [Pairs(x[batch.mask].float(), e[batch.mask].float()) for x, e in zip(inputs, errors, strict=True)]
            )
            loss += float(part)
        if not loss < torch.inf:
            raise RunFailed("the loss is no longer finite, so nothing was learned; try a lower rate")
        pairs = {
            place: Pairs(*map(torch.cat, zip(*parts, strict=True)))
            for place, *parts in zip(self.trained, *found, strict=True)
        }
        self.steps += 1
        for site in self.sites:
            period = self.periods[site.level]
            self.pending[site] += self._direction(site.place, pairs[site.place], loss)
            if is_last or self.steps % period == 0:
                self._apply(site, self.pending[site].div_((self.steps - 1) % period + 1), self.rate * share)
        return loss

    def _direction(self, place: Place, pairs: Pairs, loss: float) -> Tensor:
        """The gradient G; or the exact form of the delta rule, G C^-1, sized to remove its share of the loss."""
        if self.teaching.rule == "gradient":
            return pairs.errors.T @ pairs.inputs
        direction = pairs.errors.T @ (pairs.inputs @ self.inverses[place])
        slope = ((pairs.inputs @ direction.T) * pairs.errors).sum().clamp(min=1e-30)
        longest = _LONGEST_STEP * self.norms[place] / direction.norm().clamp(min=1e-30)
        return direction.mul_(torch.minimum(loss / len(self.sites) / slope, longest))

    def _apply(self, site: Site, direction: Tensor, rate: float) -> None:
        change, trained = self.changes[site.place], self.trained[site.place]
        if self.teaching.rule == "gradient":
            change.grad, self.adams[site].param_groups[0]["lr"] = direction, rate
            self.adams[site].step()
            change.grad = None
        else:
            change.sub_(direction, alpha=rate)
        direction.zero_()
        torch.add(trained, widen(change, trained.shape[1]), out=self.stack.matrix(site.place).weight.data)

    def _taps(self) -> dict[Place, Tap]:
        return {place: Tap(LevelState(), [], self.model.config.level_rank, True) for place in self.trained}


def teach(
    model: StreamingModel,
    taught: Taught,
    examples: Sequence[Example],
    teaching: Teaching,
    progress: Progress,
    passes: Passes | None = None,
) -> tuple[Taught, float]:
    """What is known after `examples`, and the mean loss of their last pass. `passes` may be shared between calls."""
    teacher, passes = Teacher(model, taught, teaching), passes or Passes(teaching.layers(model)[0])
    stack, losses = teacher.stack, []

    def in_parts(some: Sequence[Example], tokens: int) -> Iterator[Batch]:
        return (passes.batch(stack, [some[at] for at in part]) for part in by_length([x.ids for x in some], tokens))

    with teacher.lesson():
        for share in passes.prepare(stack, examples):
            progress("reading the examples", share)
        if teaching.rule == "least_squares":
            seen = 0
            for batch in in_parts(examples, _STEP_TOKENS // 4):
                teacher.observe(batch)
                progress("measuring their inputs", (seen := seen + len(batch.x)) / len(examples))
            teacher.invert()
        batches = shuffled_batches(examples, teaching.batch_size, teaching.epochs, teaching.seed)
        for number, some in enumerate(batches):
            parts = answer_parts(stack, list(in_parts(some, _STEP_TOKENS)))
            losses.append(teacher.step(parts, 1 - number / len(batches), number + 1 == len(batches)))
            progress(f"learning, loss {losses[-1]:.3f}", (number + 1) / len(batches))
    last = losses[-len(batches) // teaching.epochs :]
    return teacher.result, sum(last) / len(last)
