"""What a memory carries from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class State(dict[str, Tensor]):
    """Named tensors whose first axis is the batch row. A pytree, and ready for safetensors as it is."""

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply `change` to every tensor."""
        return type(self)({name: change(tensor) for name, tensor in self.items()})

    def detach(self) -> Self:
        """Cut the graph, so that gradients stop at this point of the stream."""
        return self.map(Tensor.detach)

    def to(self, device: torch.device | str) -> Self:
        """Move to a device. Dtypes stay as they are."""
        return self.map(lambda tensor: tensor.to(device))

    def select(self, rows: Sequence[int] | Tensor) -> Self:
        """Take rows by index, in any order and with repeats."""
        index = torch.as_tensor(rows)
        if index.dtype == torch.bool or index.ndim != 1:
            raise ValueError(f"rows must be a list of indices, not {index.dtype} of shape {list(index.shape)}")
        return self.map(lambda tensor: tensor[index.to(tensor.device, torch.long)])

    def join(self, *others: Self) -> Self:
        """Put the rows of `others` after these: the inverse of `select`."""
        return type(self)({name: torch.cat([state[name] for state in (self, *others)]) for name in self})

    def part(self, prefix: str) -> "State":
        """The tensors named `prefix.NAME`: an inner layer's state."""
        return State({name.removeprefix(f"{prefix}."): x for name, x in self.items() if name.startswith(f"{prefix}.")})

    @classmethod
    def of_parts(cls, **parts: "State") -> Self:
        """The inverse of `part`."""
        return cls({f"{prefix}.{name}": x for prefix, part in parts.items() for name, x in part.items()})

    @property
    def nbytes(self) -> int:
        """Bytes held by all rows."""
        return sum(tensor.nbytes for tensor in self.values())


def _register_pytree(cls: type[State]) -> None:
    pytree.register_pytree_node(
        cls,
        lambda state: (list(state.values()), list(state)),
        lambda tensors, names: cls(zip(names, tensors, strict=True)),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda state: ([(pytree.MappingKey(n), t) for n, t in state.items()], list(state)),
    )


_register_pytree(State)
