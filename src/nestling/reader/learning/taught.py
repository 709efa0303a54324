"""What a memory was taught, as opposed to what it read. Reading neither changes nor decays it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nestling.errors import InputError
from nestling.models import StreamingModel
from nestling.models.levels import Place, widen
from nestling.reader.learning.readout import LabelReadout

PREFIX = "taught."
_DIGEST_BYTES = 32


class Bookmark(NamedTuple):
    """Where an unfinished study stopped. The `digest` is of its documents and settings."""

    digest: str
    step: int


@dataclass(frozen=True)
class Taught:
    """The levels' starting point, and what `predict` needs besides.

    Args:
        changes: what is added to each adapted matrix [out,in].
        moments: the sum of x x^T [in,in] over the inputs that the least-squares rule has seen there.
        labels: those seen so far.
        readout: the label read-out, whose classes are the first of `labels`.
        method: that by which labels were last learned.
        is_free: whether the last `learn` was of other answers than labels.
        studies, bookmark: how many studies have been finished, and the last if it was not.
    """

    changes: Mapping[Place, Tensor] = field(default_factory=dict)
    moments: Mapping[Place, Tensor] = field(default_factory=dict)
    labels: tuple[str, ...] = ()
    readout: LabelReadout | None = None
    method: str | None = None
    studies: int = 0
    bookmark: Bookmark | None = None
    is_free: bool = False

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors().values()) + sum(len(label.encode()) for label in self.labels)

    @contextmanager
    def applied(self, model: StreamingModel) -> Iterator[None]:
        """Within the block, the model's matrices hold the changes."""
        levels = model.levels()
        weights = {place: levels.weights[place] for place in self.changes} if levels else {}
        originals = {place: weight.data for place, weight in weights.items()}
        try:
            with torch.inference_mode(False):
                for place, weight in weights.items():
                    weight.data = originals[place] + widen(self.changes[place], weight.shape[1]).to(weight)
            yield
        finally:
            for place, weight in weights.items():
                weight.data = originals[place]

    def tensors(self) -> dict[str, Tensor]:
        named = {f"readout.{name}": x for name, x in self.readout._asdict().items()} if self.readout else {}
        for kind, tensors in (("change", self.changes), ("moments", self.moments)):
            named |= {f"{kind}.{layer}.{matrix}": x for (layer, matrix), x in tensors.items()}
        if self.changes:  # of one size, whatever was studied
            digest, step = self.bookmark or ("00" * _DIGEST_BYTES, 0)
            named["study"] = torch.tensor([self.studies, step, *bytes.fromhex(digest)])
        return {PREFIX + name: x.contiguous() for name, x in named.items()}

    def metadata(self) -> dict[str, str]:
        saved = {"labels": self.labels, "method": self.method, "is_free": self.is_free}
        return {"taught": json.dumps(saved)} if self.labels else {}

    @classmethod
    def from_saved(cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], model: StreamingModel) -> Self:
        """The inverse of `tensors` and `metadata`, checked against the model."""
        labels, method, is_free = saved_labels(metadata)
        left, parts = {name.removeprefix(PREFIX): x.to(model.device) for name, x in tensors.items()}, {}
        levels, width = model.levels(), model.config.hidden_size
        for kind in ("change", "moments"):
            parts[kind] = {
                place: _take(left, name, _shape(kind, weight, model.config.level_rank))
                for place, weight in (levels.weights.items() if levels else ())
                if (name := f"{kind}.{place[0]}.{place[1]}") in left
            }
        readout = None
        if "readout.counts" in left:
            count = min(left["readout.counts"].numel(), len(labels))
            shapes = (width, width), (count, width), (count,), (count, width)
            named = zip(LabelReadout._fields, shapes, strict=True)
            readout = LabelReadout(*(_take(left, f"readout.{name}", shape).cpu().double() for name, shape in named))
            if not count or readout.counts.min() < 0:
                raise InputError("the read-out has no labels, or a negative count")
        counts = left.pop("study", torch.zeros(2 + _DIGEST_BYTES, dtype=torch.long))
        if (
            counts.shape != (2 + _DIGEST_BYTES,)
            or counts.dtype != torch.long
            or counts.min() < 0
            or counts[2:].max() > 255
        ):
            raise InputError(f"the tensor {PREFIX + 'study'!r} is not two counts and a digest")
        studies, step, *digest = counts.tolist()
        bookmark = Bookmark(bytes(digest).hex(), step) if step else None
        for name in left:
            raise InputError(f"the tensor {PREFIX + name!r} is not one of this model")
        return cls(parts["change"], parts["moments"], labels, readout, method, studies, bookmark, is_free)


def saved_labels(metadata: Mapping[str, str]) -> tuple[tuple[str, ...], str | None, bool]:
    """The labels, their method and `is_free`, from a memory file's metadata."""
    try:
        saved: Any = json.loads(metadata.get("taught", '{"labels": [], "method": null}'))
        labels, method = saved["labels"], saved["method"]
        if isinstance(labels, list) and isinstance(method, str | None) and all(x.encode() for x in labels):
            return tuple(labels), method, saved.get("is_free") is True
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise InputError("the memory's list of labels cannot be read")


def _shape(kind: str, weight: Tensor, rank: int | None) -> tuple[int, ...]:
    inputs = min(weight.shape[1], rank or weight.shape[1])
    return (len(weight) if kind == "change" else inputs), inputs


def _take(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = tensors.pop(name, None)
    if (
        tensor is None
        or tensor.shape != shape
        or tensor.dtype not in (torch.float32, torch.float64)
        or not tensor.isfinite().all()
    ):
        raise InputError(f"the tensor {PREFIX + name!r} is not {list(shape)} finite numbers")
    return tensor
