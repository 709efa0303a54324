"""The levels' inner optimisers that work on a whole chunk's gradient G [B,out,in]. docs/levels.md has the equations."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nestling.optim.m3 import orthogonalise

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.99
_TINY = 1e-12


class Lesson(NamedTuple):
    """What a level knows when its chunk closes."""

    gradient: Tensor
    change: Tensor
    held: Tensor | None
    """The rule's own buffer."""
    rate: float
    weight_norm: Tensor
    tokens: int
    closed: Tensor
    """How many of the level's chunks have closed in this document, this one included [B,1,1]."""


def frobenius(matrices: Tensor) -> Tensor:
    """The norms [B,1,1] of matrices [B,out,in]."""
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)


def clipped_size(rate: float, weight_norm: Tensor, gradient_norm: Tensor) -> Tensor:
    """The factor that makes `rate |W| clip(|W| G)` of G."""
    return rate * weight_norm.square() / (weight_norm * gradient_norm).clamp(min=1)


def _sgd(lesson: Lesson) -> tuple[Tensor, None]:
    return -lesson.rate * lesson.tokens * lesson.gradient, None  # (71) sums over the chunk.


def _momentum(lesson: Lesson) -> tuple[Tensor, Tensor]:
    assert lesson.held is not None
    size = clipped_size(lesson.rate, lesson.weight_norm, frobenius(lesson.gradient))
    velocity = lesson.held.lerp(-size * lesson.gradient, 1 - _MOMENTUM)
    return velocity, velocity


def _adam(lesson: Lesson) -> tuple[Tensor, Tensor]:
    assert lesson.held is not None
    squares = lesson.held.lerp(lesson.gradient.square(), 1 - _SQUARE_DECAY)
    size = (squares / (1 - _SQUARE_DECAY**lesson.closed)).sqrt() + _TINY
    return -lesson.rate * lesson.weight_norm / math.sqrt(size[0].numel()) * lesson.gradient / size, squares


def _muon(lesson: Lesson) -> tuple[Tensor, None]:
    direction = orthogonalise(lesson.gradient)
    return -lesson.rate * lesson.weight_norm * direction / frobenius(direction).clamp(min=_TINY), None


def _dgd(lesson: Lesson) -> tuple[Tensor, Tensor]:
    """(57), for which the buffer has gathered the mean of x x^T over the chunk's unit inputs."""
    assert lesson.held is not None
    eta = clipped_size(lesson.rate, lesson.weight_norm, frobenius(lesson.gradient))
    return -eta / (1 + eta) * (lesson.change @ lesson.held + lesson.gradient), torch.zeros_like(lesson.held)


INNER_RULES: Mapping[str, Callable[[Lesson], tuple[Tensor, Tensor | None]]] = {
    "sgd": _sgd,
    "momentum": _momentum,
    "adam": _adam,
    "muon": _muon,
    "dgd": _dgd,
}
"""Each gives the step that is added to the decayed change, and its buffer's new value."""


def buffer_shape(rule: str, width_out: int, width_in: int) -> tuple[int, int] | None:
    """The shape of a row's buffer, if the rule has one."""
    return {"momentum": (width_out, width_in), "adam": (width_out, width_in), "dgd": (width_in, width_in)}.get(rule)
