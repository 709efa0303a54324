"""Teaching the continuum levels from answers, with any batches and passes.

The fastest level steps at every batch, and each slower one as much more rarely as its chunks are longer (71).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nestling import ops
from nestling.errors import InputError, RunFailed, check_choice, check_choices, check_count
from nestling.host import check_fits
from nestling.models import StreamingModel
from nestling.models.level_config import MATRICES
from nestling.models.levels import LevelState, Pairs, Place, Site, Tap, widen
from nestling.models.stack import Stack, dithered
from nestling.ops.backends import no_autocast
from nestling.progress import Progress
from nestling.reader.learning.examples import (
    Batch,
    Example,
    Passes,
    answer_losses,
    by_length,
    scored_hidden,
    shuffled_batches,
)
from nestling.reader.learning.taught import Taught

RowLosses = Callable[[Tensor], Tensor]
"""The loss [B] of each row, given the head's inputs [S,D] at the scored tokens."""
RATES = {"least_squares": 1.0, "gradient": 3e-4}
_DAMPING = 1.0
_LONGEST_STEP = 0.05  # as a share of the trained matrix's norm
_ROW_DAMPING = _OUTPUT_DAMPING = 0.1


@dataclass(frozen=True, kw_only=True)
class Teaching:
    """How the levels are taught. docs/learning.md describes each setting."""

    rule: str = "least_squares"
    rate: float | None = None
    epochs: int = 2
    batch_size: int = 8
    depth: int = 6
    matrices: Sequence[str] = ("down",)
    precision: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "depth"):
            check_count(name, getattr(self, name))
        check_choice("precision", self.precision, ops.PRECISIONS)
        check_choices("matrices", self.matrices, MATRICES)
        if self.rate is not None and not 0 < self.rate <= 10:
            raise InputError(f"rate must be above 0 and at most 10, not {self.rate}")

    def layers(self, model: StreamingModel) -> list[int]:
        """The highest `depth` of the adapted layers."""
        if not model.config.levels:
            raise InputError("this model has no continuum levels to teach")
        return model.config.adapted_layers()[-self.depth :]


class Teacher:
    """Steps copies of what was `taught`. It works within `lesson`, while the model's matrices hold them."""

    def __init__(self, model: StreamingModel, taught: Taught, teaching: Teaching, together: bool = False) -> None:
        """With `together`, every level steps at every batch."""
        config, layers = model.config, teaching.layers(model)
        matrices = set(teaching.matrices) & set(config.level_matrices) or config.level_matrices
        self.model, self.stack, self.taught, self.teaching = model, Stack(model), taught, teaching
        self.sites = [site for site in config.sites() if site.place[0] in layers and site.place[1] in matrices]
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
        self.pending: dict[Site, Tensor] = {}
        self.moments: dict[Place, Tensor] = {}
        self.fishers: dict[Place, Tensor] = {}
        self.inverses: dict[Place, Tensor] = {}
        self.gains: dict[Place, Tensor] = {}
        self.adams = {site: torch.optim.Adam([self.changes[site.place]], fused=True) for site in self.sites}

    @property
    def result(self) -> Taught:
        old = self.taught.moments
        moments = {place: new + old[place] if place in old else new for place, new in self.moments.items()}
        return replace(self.taught, changes={**self.taught.changes, **self.changes}, moments={**old, **moments})

    @contextmanager
    def lesson(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), self.result.applied(self.model):  # noqa: SIM117
            with self.stack.quickened(self.teaching.precision):
                yield

    def observe(self, batch: Batch, weight: float = 1.0, outputs: bool = False) -> None:
        """Add a batch's inputs to the moments, which `invert` then turns into the least-squares rule's gains.

        With `outputs`, steps will also avoid the directions of the outputs that this batch's loss depends on most.
        """
        with torch.set_grad_enabled(outputs):
            hidden = scored_hidden(self.stack, batch, taps := self._taps())
            loss = answer_losses(self.stack, batch, hidden).sum() if outputs else None
        inputs, results = zip(*(tap.release() for tap in taps.values()), strict=True)
        self._add_squares(self.moments, inputs, batch, weight)
        if loss is not None:
            self._add_squares(self.fishers, torch.autograd.grad(loss, results), batch, 1.0)

    def protect(self, batch: Batch, weight: float) -> None:
        """Add to the moments the inputs that each row's answer now depends on, with `weight` in all for a row."""
        with torch.enable_grad():
            hidden = scored_hidden(self.stack, batch, taps := self._taps())
            # Each token's margin: its loss is near 0 once it is learned, and so would be that gradient.
            logits = self.stack.logits(hidden).float()
            rivals = logits.scatter(1, batch.targets[:, None], -torch.inf).logsumexp(1)
            margin = (logits.gather(1, batch.targets[:, None])[:, 0] - rivals).sum()
        inputs, outputs = zip(*(tap.release() for tap in taps.values()), strict=True)
        rows = batch.packing.owned.float()
        for place, seen, gradient in zip(taps, inputs, torch.autograd.grad(margin, outputs), strict=True):
            with no_autocast(rows):
                effects = rows * self.stack.tapped(gradient, batch.packing).float().square().sum(1)
                shares = (effects / effects.sum(1, keepdim=True).clamp(min=1e-30)).sum(0)
                x = self.stack.tapped(seen, batch.packing).float() * (weight * shares).sqrt()[:, None]
                self.moments[place] = self.moments.get(place, 0) + ops.linear(x.T, x.T)

    def invert(self, damping: float = _DAMPING, by_own: bool = False) -> None:
        """With `by_own`, the damping is a share of this lesson's moments alone, and so spares earlier ones more."""
        moments = self.result.moments
        for place in self.trained:
            scale = self.moments[place] if by_own else None
            self.inverses[place] = _inverse(moments[place], damping, scale).to(self._dtype(place))
        self.gains = {place: _inverse(x, _OUTPUT_DAMPING).to(self._dtype(place)) for place, x in self.fishers.items()}

    def step(self, batch: Batch, share: float, is_last: bool, losses_of: RowLosses | None = None) -> float:
        """Learn from a batch, at this `share` of the rate. Returns its loss for each scored token."""
        with torch.enable_grad():
            hidden = scored_hidden(self.stack, batch, taps := self._taps())
            losses = losses_of(hidden) if losses_of else batch.by_row(answer_losses(self.stack, batch, hidden))
            loss = losses.sum() / len(hidden)
        if not loss.isfinite():
            raise RunFailed("the loss is no longer finite, so nothing was learned; try a lower rate")
        inputs, outputs = zip(*(tap.release() for tap in taps.values()), strict=True)
        pairs = {
            place: Pairs(*(self.stack.tapped(x, batch.packing).to(self._dtype(place)) for x in both))
            for place, *both in zip(taps, inputs, torch.autograd.grad(loss, outputs), strict=True)
        }
        if self.teaching.rule == "least_squares":
            pairs = self._solved(pairs, batch.packing.owned, losses.detach() / len(hidden))
        self.steps += 1
        for site in self.sites:
            period, pair = self.periods[site.level], pairs[site.place]
            direction = ops.linear(pair.errors.T, pair.inputs.T).float()
            self.pending[site] = self.pending[site].add_(direction) if site in self.pending else direction
            if is_last or self.steps % period == 0:
                self._apply(site, self.pending.pop(site), (self.steps - 1) % period + 1, self.rate * share)
        return float(loss.detach())

    def scale(self, share: float) -> None:
        """Keep only this share of all steps so far."""
        for place, change in self.changes.items():
            change.mul_(share).add_(self.taught.changes.get(place, 0.0), alpha=1 - share)
            self._install(place)

    def _solved(self, pairs: Mapping[Place, Pairs], owned: Tensor, losses: Tensor) -> dict[Place, Pairs]:
        """The exact form of the delta rule: the step that removes each row's loss [B] and best spares old inputs.

        Row i has the gradient G_i, and U_i = F^-1 G_i C^-1. The step sum a_j U_j has sum <G_i, U_j> a_j = loss_i.
        """
        whitened, shares, rows = {}, {}, owned.float()
        kernel = rows.new_zeros(len(rows), len(rows))
        for place, (inputs, errors) in pairs.items():
            gained = ops.linear(errors, self.gains[place]) if self.gains else errors
            whitened[place] = Pairs(ops.linear(inputs, self.inverses[place]), gained)
            products = ops.linear(whitened[place].inputs, inputs).float() * ops.linear(gained, errors).float()
            with no_autocast(rows):
                own = rows @ products @ rows.T
            shares[place] = 1 / own.trace().clamp(min=1e-30)  # so that every matrix does an equal part
            kernel += own * shares[place]
        kernel.diagonal().add_(_ROW_DAMPING * kernel.diagonal().mean() + 1e-30)
        by_token = (torch.linalg.solve(kernel, losses).clamp(min=0)[:, None] * rows).sum(0)[:, None]
        return {
            place: Pairs(inputs, (errors * (by_token * shares[place])).to(errors.dtype))
            for place, (inputs, errors) in whitened.items()
        }

    def _apply(self, site: Site, total: Tensor, count: int, rate: float) -> None:
        """Step by the mean of `count` directions."""
        change = self.changes[site.place]
        if self.teaching.rule == "gradient":
            change.grad, self.adams[site].param_groups[0]["lr"] = total / count if count > 1 else total, rate
            self.adams[site].step()
            change.grad = None
        else:
            longest = _LONGEST_STEP * self.norms[site.place] / total.norm().clamp(min=1e-30)
            change.addcmul_(total, longest.clamp(max=1 / count), value=-rate)
        self._install(site.place)

    def _install(self, place: Place) -> None:
        weight, trained = self.stack.matrix(place).weight, self.trained[place]
        taught = trained + widen(self.changes[place], trained.shape[1])
        weight.data = dithered(taught) if weight.dtype == torch.bfloat16 else taught.to(weight)

    def _add_squares(self, sums: dict[Place, Tensor], tapped: Sequence[Tensor], batch: Batch, weight: float) -> None:
        for place, seen in zip(self.trained, tapped, strict=True):
            with no_autocast(x := self.stack.tapped(seen, batch.packing).float()):
                squares = ops.linear(x.T, x.T).mul_(weight)
            sums[place] = sums[place].add_(squares) if place in sums else squares

    def _dtype(self, place: Place) -> torch.dtype:
        return self.stack.matrix(place).weight.dtype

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
    with teacher.lesson():
        for share in passes.prepare(stack, examples):
            progress("reading the examples", share)
        if teaching.rule == "least_squares":
            seen = 0
            for group in by_length([example.ids for example in examples]):
                teacher.observe(passes.batch(stack, [examples[at] for at in group]))
                progress("measuring their inputs", (seen := seen + len(group)) / len(examples))
            teacher.invert()
        batches = shuffled_batches(examples, teaching.batch_size, teaching.epochs, teaching.seed)
        for number, some in enumerate(batches):
            losses.append(
                teacher.step(passes.batch(stack, some), 1 - number / len(batches), number + 1 == len(batches))
            )
            progress(f"learning, loss {losses[-1]:.3f}", (number + 1) / len(batches))
    last = losses[-len(batches) // teaching.epochs :]
    return teacher.result, sum(last) / len(last)


def _inverse(squares: Tensor, damping: float, scale: Tensor | None = None) -> Tensor:
    total = squares.to(torch.float64, copy=True)
    median = (total if scale is None else scale).diagonal().median()
    total.diagonal().add_(damping * median + 1e-6 * total.diagonal().mean() + 1e-12)
    return torch.cholesky_inverse(torch.linalg.cholesky(total))
