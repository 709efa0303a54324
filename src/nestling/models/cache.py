"""Everything that a model carries from one call to the next."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from nestling.errors import InputError
from nestling.memory import State
from nestling.models.continuum import ContinuumState


class NestlingCache(Cache):
    """The memories' states and the levels' progress, for each row. Make one with `model.new_cache(batch)`.

    A call advances the cache in place by giving it new tensors. It never writes into the old ones.
    """

    def __init__(self, states: list[State], progress: ContinuumState | None, batch: int, bounded: bool) -> None:
        super().__init__(layers=[])
        self.states, self.progress, self.rows, self.bounded = states, progress, batch, bounded
        self.length = 0  # columns read, padding included

    def __repr__(self) -> str:
        return f"NestlingCache(rows={self.rows}, length={self.length}, nbytes={self.nbytes})"

    def __len__(self) -> int:
        return len(self.states)

    @property
    def nbytes(self) -> int:
        """Bytes held by all rows."""
        return sum(part.nbytes for part in self._parts().values())

    @property
    def updates(self) -> Tensor | None:
        """How many steps each level has taken in each row [B,levels], over all documents."""
        return self.progress.learned["updates"] if self.progress else None

    @property
    def skipped(self) -> Tensor | None:
        """How many chunks of each row [B] were not learned from, being noise or having no finite gradient."""
        return self.progress.learned["skipped"] if self.progress else None

    @property
    def open_tokens(self) -> Tensor | None:
        """How many tokens each row [B] has in its open chunk."""
        return self.progress.chunk["filled"] if self.progress else None

    def copy(self) -> Self:
        """A cache that goes on independently of this one. No tensor is copied."""
        return copy.copy(self)

    def join(self, *others: Self) -> Self:
        """A new cache with the rows of `others` after these. Its `length` is this one's."""
        parts = [other.copy().detach()._parts() for other in others]
        joined = (
            self.copy().detach()._change(lambda name, part: part.join(*(more[name] for more in parts)))
            if others
            else self.copy()
        )
        joined.rows += sum(other.rows for other in others)
        return joined

    def detach(self) -> Self:
        """Cut the graph and fold the levels' pairs into matrices, in place. Call it between training segments."""
        return self._change(lambda _, part: part.detach())

    def to(self, device: torch.device | str) -> Self:
        """Move to a device, in place."""
        return self._change(lambda _, part: part.to(device))

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all tensors, ready for safetensors."""
        tensors = self.copy().detach()._tensors()
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over the `state_dict` of a cache of the same model and batch. On `InputError`, nothing has changed."""
        own = self.copy().detach()
        expected = own._tensors()
        if odd := sorted(expected.keys() ^ tensors.keys()):
            raise InputError(f"the tensor {odd[0]!r} is {'missing' if odd[0] in expected else 'not one of this model'}")
        for name, like in expected.items():
            grows = not self.bounded and name.endswith((".keys", ".values"))
            _check_tensor(name, tensors[name], like, grows)
        if own.progress and (tensors["chunk.filled"] > expected["chunk.tokens"].shape[1]).any():
            raise InputError("the tensor 'chunk.filled' counts more tokens than a chunk has")

        def load(prefix: str, part: State) -> State:
            return type(part)(
                {name: tensors[f"{prefix}.{name}"].to(old.device, copy=True) for name, old in part.items()}
            )

        own._change(load)
        self.states, self.progress, self.length = own.states, own.progress, int(tensors["length"])

    # What `generate` asks of a cache.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self._change(lambda _, part: part.select(indices))
        self.rows = len(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.rows).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("a memory cannot unread tokens; keep a cache.copy() from the point to return to")

    def reset(self) -> None:
        raise InputError("a Nestling cache cannot be emptied; make another with model.new_cache(batch)")

    @property
    def batch_size(self) -> int:
        return self.rows

    @property
    def is_croppable(self) -> bool:
        return False

    def _parts(self) -> dict[str, State]:
        parts = {f"mixer.{layer}": state for layer, state in enumerate(self.states)}
        if self.progress:
            learned, chunk, starts = self.progress
            parts |= {"levels": learned, "chunk": chunk}
            parts |= {f"start.{layer}": state for layer, state in enumerate(starts, len(self.states) - len(starts))}
        return parts

    def _tensors(self) -> dict[str, Tensor]:
        named = {f"{prefix}.{name}": x for prefix, part in self._parts().items() for name, x in part.items()}
        return named | {"length": torch.tensor(self.length)}

    def _change(self, change: Callable[[str, State], Any]) -> Self:
        parts = [change(prefix, part) for prefix, part in self._parts().items()]
        self.states, rest = parts[: len(self.states)], parts[len(self.states) :]
        self.progress = ContinuumState(rest[0], rest[1], rest[2:]) if rest else None
        return self


def _check_tensor(name: str, tensor: Tensor, like: Tensor, grows: bool) -> None:
    """A tensor that `grows` is [B,H,S,K] with any S."""
    shape = list(like.shape)
    if grows and tensor.ndim == like.ndim:
        shape[2] = tensor.shape[2]
    if list(tensor.shape) != shape or tensor.dtype != like.dtype:
        raise InputError(f"the tensor {name!r} is {tensor.dtype} {list(tensor.shape)}, not {like.dtype} {shape}")
    if not tensor.isfinite().all():
        raise InputError(f"the tensor {name!r} is not finite")
    if not tensor.is_floating_point() and (tensor < 0).any():
        raise InputError(f"the tensor {name!r} has a negative count")
