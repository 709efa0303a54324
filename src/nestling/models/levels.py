"""What the continuum levels hold and how they step (71). Nothing here knows the model that they adapt."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestling import ops
from nestling.memory import State
from nestling.models.inner_rules import INNER_RULES, Lesson, buffer_shape, clipped_size, frobenius
from nestling.models.whitened import Moments, depth_weight, whitened_step
from nestling.ops.backends import no_autocast, working_dtype

_MERGED_TOKENS = 64
_MOST_REPEATS = 64  # A chunk whose tokens each come this often, on average, is no text.

Place = tuple[int, str]
"""A layer's index, and the name of a matrix in it."""


class Site(NamedTuple):
    """One level's hold on one matrix."""

    place: Place
    level: int

    @property
    def name(self) -> str:
        return f"{self.place[0]}.{self.place[1]}.{self.level}"


def deal_sites(levels: int, layers: Sequence[int], matrices: Sequence[str]) -> list[Site]:
    """Deal the levels over the layers in turn, until every layer has a level and every level a layer."""
    turns = range(max(levels, len(layers)))
    return [Site((layers[turn % len(layers)], matrix), turn % levels) for turn in turns for matrix in matrices]


class Pairs(NamedTuple):
    """The matrix `errors^T inputs` of each row, as its factors [B,P,in] and [B,P,out]."""

    inputs: Tensor
    errors: Tensor

    def added_to(self, matrix: Tensor, scale: float = 1.0) -> Tensor:
        return torch.baddbmm(matrix, self.errors.mT, self.inputs, alpha=scale)

    def norm(self) -> Tensor:
        """The Frobenius norm [B,1,1], from the two Gram matrices."""
        squares = (self.inputs @ self.inputs.mT) * (self.errors @ self.errors.mT)
        return squares.sum((1, 2), keepdim=True).clamp(min=0).sqrt()

    def is_finite(self) -> Tensor:
        """Whether each row's matrix, and the square of its norm, are sure to be finite [B]."""
        return (frobenius(self.inputs) * frobenius(self.errors)).square().isfinite().flatten()

    def are_lighter(self) -> bool:
        """Whether these pairs take less room and time than their matrix."""
        count, width_in, width_out = *self.inputs.shape[1:], self.errors.shape[2]
        return count * (width_in + width_out) < width_in * width_out


class LevelState(State):
    """What the levels have learned.

    - `chunks` [B]: fastest chunks closed since the document began. `updates` [B,levels] and `skipped` [B] count.
    - `change.SITE` [B,out,in]: what is added to the trained matrix.
    - `gradient.SITE` [B,out,in], for the slower levels: the part of their chunk's mean gradient known so far.
      Under the whitened rule it holds their steps so far, and `mean`, `variance` and `power` hold the `Moments`.
      Under the `inner_rules` every level has one, and `held.SITE` is the rule's own buffer.
    - `kept.SITE` [B,1,1], `inputs.SITE` and `errors.SITE`, for the fastest level within a training segment: the
      change is then `kept * change + errors^T inputs`, so that the graph holds one matrix and not one a chunk.
    """

    def recent(self, site: str) -> Pairs | None:
        return Pairs(self[f"inputs.{site}"], self[f"errors.{site}"]) if f"kept.{site}" in self else None

    def fold(self) -> Self:
        """The same state, with all pairs multiplied out."""
        state = type(self)(self)
        for site in [name.removeprefix("kept.") for name in self if name.startswith("kept.")]:
            pairs = Pairs(state.pop(f"inputs.{site}"), state.pop(f"errors.{site}"))
            with no_autocast(pairs.inputs):
                state[f"change.{site}"] = pairs.added_to(state.pop(f"kept.{site}") * state[f"change.{site}"])
        return state

    def detach(self) -> Self:
        return self.fold()  # The outer gradient is first order, so nothing here has a graph.

    def restart(self, rows: Tensor) -> Self:
        """Start a new document in the `rows` [B] that are true. The counts go on."""
        state = self.fold()
        for name in state.keys() - {"updates", "skipped"}:
            state[name] = state[name].masked_fill(rows.view(-1, *[1] * (state[name].ndim - 1)), 0)
        return state


class Tap:
    """Stands behind one matrix for one pass: `y = tap(x, matrix(x))` adds each row's change."""

    def __init__(self, state: LevelState, sites: list[str], rank: int | None, record: bool) -> None:
        self.state, self.sites, self.rank, self.record = state, sites, rank, record
        self.seen: list[tuple[Tensor, Tensor]] | None = []

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        with no_autocast(x):
            x = _project(x.to(working_dtype(x)), self.rank)
            for site in self.sites:
                y = y + self._read(site, x).to(y.dtype)
        return self._recorded(x, y)

    def through(self, matrix: nn.Linear, x: Tensor) -> Tensor:
        """`tap(x, matrix(x))`. For one long row, adding the change to the matrix is cheaper than a second product."""
        changes = [self.state[f"change.{site}"] for site in self.sites if not self.state.recent(site)]
        plain = 0 < len(changes) == len(self.sites) and self.rank is None and matrix.bias is None
        if not plain or len(x) > 1 or x.shape[1] < _MERGED_TOKENS or matrix.weight.dtype != changes[0].dtype:
            return self(x, matrix(x))
        merged = sum((change[0] for change in changes), matrix.weight)
        return self._recorded(x.to(merged.dtype), ops.linear(x, merged))

    def _recorded(self, x: Tensor, y: Tensor) -> Tensor:
        if self.record:
            y.requires_grad_()  # The weights below may all be frozen.
            if self.seen is not None:
                self.seen.append((x.detach(), y))
        return y

    def release(self) -> tuple[Tensor, Tensor]:
        """The recorded input and output. Later calls, which checkpointing makes, are not recorded."""
        (seen,), self.seen = self.seen or [], None
        return seen

    def _read(self, site: str, x: Tensor) -> Tensor:
        y = x @ self.state[f"change.{site}"].mT
        if (pairs := self.state.recent(site)) is None:
            return y
        return torch.baddbmm(y * self.state[f"kept.{site}"], x @ pairs.inputs.mT, pairs.errors)


@dataclass(frozen=True)
class Levels:
    """The inner optimiser. When a level's chunk closes, each of its trained matrices W has its change E stepped:

        E = (1 - decay) E - rate |W| clip(|W| G),    clip(U) = U / max(1, |U|)

    G is the gradient of the chunk's mean loss, so |E| never passes |W| rate / decay. That is the "clipped" `rule`.
    Under "whitened", every fastest chunk adds a `whitened_step`, which a slower level holds back until its own closes.
    The other rules are those of `inner_rules`. When `nested`, a level's change is dropped as the next one updates.
    """

    chunks: Sequence[int]
    rates: Sequence[float]
    decays: Sequence[float]
    rule: str
    noise: float | None
    rank: int | None
    sites: Sequence[Site]
    weights: Mapping[Place, Tensor]
    on_chunk: Callable[[Mapping[Place, Pairs]], None] | None = None
    nested: bool = False

    def initial_state(self, batch: int) -> LevelState:
        weight = next(iter(self.weights.values()))
        counts = {"chunks": (batch,), "updates": (batch, len(self.chunks)), "skipped": (batch,)}
        state = LevelState({name: weight.new_zeros(shape, dtype=torch.long) for name, shape in counts.items()})
        for site in self.sites:
            width_out, width_in = self.weights[site.place].shape
            shape = (batch, width_out, min(width_in, self.rank or width_in))
            for kind in ("change", "gradient") if site.level or self.rule in INNER_RULES else ("change",):
                state[f"{kind}.{site.name}"] = weight.new_zeros(shape, dtype=working_dtype(weight))
            if held := buffer_shape(self.rule, *shape[1:]):
                state[f"held.{site.name}"] = weight.new_zeros(batch, *held, dtype=working_dtype(weight))
            if self.rule == "whitened":
                for kind, width in zip(Moments._fields, (shape[2], shape[2], width_out), strict=True):
                    state[f"{kind}.{site.name}"] = weight.new_zeros(batch, 1, width, dtype=working_dtype(weight))
        return state

    def taps(self, state: LevelState, record: bool) -> dict[Place, Tap]:
        """A tap for each adapted matrix. With `record`, each keeps its input and output."""
        return {
            place: Tap(state, [site.name for site in self.sites if site.place == place], self.rank, record)
            for place in self.weights
        }

    @torch.no_grad()
    def step(
        self,
        state: LevelState,
        gradients: Mapping[Place, Pairs],
        labels: Tensor,
        loss: Tensor,
        rows: Tensor,
        keep_pairs: bool,
    ) -> LevelState:
        """Close a fastest chunk in the `rows` [B] that are true, given its `labels` [B,C] and mean `loss` [B]."""
        sound = rows & loss.isfinite() & torch.stack([pairs.is_finite() for pairs in gradients.values()]).all(0)
        if self.noise is not None:
            distinct = 1 + labels.sort(1).values.diff(dim=1).count_nonzero(1)
            sound &= (loss <= self.noise) & (distinct * _MOST_REPEATS > labels.shape[1])
        if not sound.all():
            blank = ~sound[:, None, None]
            gradients = {place: Pairs(*(x.masked_fill(blank, 0) for x in pairs)) for place, pairs in gradients.items()}
        if self.on_chunk:
            self.on_chunk(gradients)
        chunks = state["chunks"] + rows
        due = [sound] + [rows & (chunks % (length // self.chunks[0]) == 0) for length in self.chunks[1:]]
        counts = {"updates": state["updates"] + torch.stack(due, 1), "skipped": state["skipped"] + (rows & ~sound)}
        state = LevelState(state, chunks=chunks, **counts)
        with no_autocast(rows):
            for site in self.sites:
                if self.rule == "whitened":
                    self._step_whitened(state, site, gradients[site.place], loss, sound, due[site.level][:, None, None])
                elif self.rule in INNER_RULES:
                    self._step_whole(state, site, gradients[site.place], due[site.level][:, None, None])
                elif site.level:
                    self._step_slower(state, site, gradients[site.place], due[site.level][:, None, None])
                else:
                    self._step_fastest(state, site, gradients[site.place], sound[:, None, None], keep_pairs)
                if self.nested and site.level + 1 < len(due):  # (72)
                    name = f"change.{site.name}"
                    state[name] = state[name].masked_fill(due[site.level + 1][:, None, None], 0)
        return state

    def drift(self, state: LevelState) -> Tensor:
        """The norm of each level's changes [B,levels], as a share of that of the matrices that it adapts."""
        state, shares = state.fold(), []
        for level in range(len(self.chunks)):
            sites = [site for site in self.sites if site.level == level]
            changes = torch.cat([frobenius(state[f"change.{site.name}"])[:, 0] for site in sites], 1)
            trained = torch.stack([self.weights[site.place].detach().norm() for site in sites])
            shares.append(changes.norm(dim=1) / trained.norm())
        return torch.stack(shares, 1)

    def _step_fastest(self, state: State, site: Site, gradient: Pairs, due: Tensor, keep_pairs: bool) -> None:
        name = site.name
        # Whichever of the matrix and its factors is smaller gives the norm sooner.
        matrix = None if gradient.are_lighter() else gradient.errors.mT @ gradient.inputs
        kept, size = self._coefficients(site, gradient.norm() if matrix is None else frobenius(matrix), due)
        if matrix is not None:
            state[f"change.{name}"] = torch.addcmul(kept * state[f"change.{name}"], size, matrix)
            return
        pairs = Pairs(gradient.inputs, size * gradient.errors)
        if f"kept.{name}" in state:
            older = Pairs(state.pop(f"inputs.{name}"), kept * state.pop(f"errors.{name}"))
            pairs = Pairs(*(torch.cat(both, 1) for both in zip(older, pairs, strict=True)))
            kept = kept * state.pop(f"kept.{name}")
        if keep_pairs and not self.nested and pairs.are_lighter():
            state.update({f"kept.{name}": kept, f"inputs.{name}": pairs.inputs, f"errors.{name}": pairs.errors})
        else:
            state[f"change.{name}"] = pairs.added_to(kept * state[f"change.{name}"])

    def _step_slower(self, state: State, site: Site, gradient: Pairs, due: Tensor) -> None:
        total = gradient.added_to(state[f"gradient.{site.name}"], self.chunks[0] / self.chunks[site.level])
        if due.any():
            kept, size = self._coefficients(site, frobenius(total), due)
            state[f"change.{site.name}"] = torch.addcmul(kept * state[f"change.{site.name}"], size, total)
            total = total.masked_fill(due, 0)
        state[f"gradient.{site.name}"] = total

    def _step_whole(self, state: State, site: Site, pairs: Pairs, due: Tensor) -> None:
        gradient, change, held = (f"{kind}.{site.name}" for kind in ("gradient", "change", "held"))
        tokens = self.chunks[site.level]
        state[gradient] = pairs.added_to(state[gradient], self.chunks[0] / tokens)
        if self.rule == "dgd":
            units = F.normalize(pairs.inputs, dim=2)
            state[held] = Pairs(units, units).added_to(state[held], 1 / tokens)
        if not due.any():
            return
        norm = torch.linalg.vector_norm(self.weights[site.place], dtype=state[change].dtype)
        count = (state["chunks"] * self.chunks[0] // tokens).clamp(min=1).to(norm.dtype)[:, None, None]
        lesson = Lesson(state[gradient], state[change], state.get(held), self.rates[site.level], norm, tokens, count)
        step, buffer = INNER_RULES[self.rule](lesson)
        state[change] = torch.where(due, step.add(state[change], alpha=1 - self.decays[site.level]), state[change])
        state[gradient] = state[gradient].masked_fill(due, 0)
        if buffer is not None:
            state[held] = torch.where(due, buffer, state[held])

    def _step_whitened(self, state: State, site: Site, pairs: Pairs, loss: Tensor, sound: Tensor, due: Tensor) -> None:
        names = [f"{kind}.{site.name}" for kind in Moments._fields]
        moments = Moments(*(state[name] for name in names)).updated(*pairs, state["chunks"], sound)
        state.update(zip(names, moments, strict=True))
        share = depth_weight(site.place[0], [layer for layer, _ in self.weights]) / len(self.sites)
        decrease = self.rates[site.level] * share * loss.to(moments.mean.dtype)
        norm = torch.linalg.vector_norm(self.weights[site.place], dtype=decrease.dtype)
        direction, size = whitened_step(pairs.errors.mT @ pairs.inputs, moments, decrease, norm)
        step = direction.mul_(size)
        if site.level:
            step += state[f"gradient.{site.name}"]
            state[f"gradient.{site.name}"] = step
            if not due.any():
                return
            state[f"gradient.{site.name}"], step = step * ~due, step * due
        kept = (1 - self.decays[site.level] * due.to(step.dtype)) ** (self.chunks[site.level] // self.chunks[0])
        state[f"change.{site.name}"] = step.addcmul_(kept, state[f"change.{site.name}"])

    def _coefficients(self, site: Site, gradient_norm: Tensor, due: Tensor) -> tuple[Tensor, Tensor]:
        """`kept` and `size` [B,1,1] of `E = kept E + size G`, which are 1 and 0 in rows that are not due."""
        scale = torch.linalg.vector_norm(self.weights[site.place], dtype=gradient_norm.dtype)
        size = -clipped_size(self.rates[site.level], scale, gradient_norm)
        return 1 - self.decays[site.level] * due.to(size.dtype), size * due


def widen(change: Tensor, width: int) -> Tensor:
    """The matrix [out,width] that acts on an input as the low-rank `change` [out,rank] does on its projection."""
    groups = math.ceil(width / change.shape[1])
    return change if groups == 1 else change.repeat(1, groups)[:, :width] / math.sqrt(groups)


def _project(x: Tensor, rank: int | None) -> Tensor:
    """The low-rank form's fixed map: channels that are `rank` apart are summed. It needs no weights and no product."""
    if rank is None or rank >= x.shape[-1]:
        return x
    groups = math.ceil(x.shape[-1] / rank)
    return F.pad(x, (0, groups * rank - x.shape[-1])).unflatten(-1, (groups, rank)).sum(-2) / math.sqrt(groups)
