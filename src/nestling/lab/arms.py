"""The lab's arms: the recall study's cells, the controls, and every registered memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from nestling import memory
from nestling.errors import InputError
from nestling.lab.cells import CONV_SIZE, Cell, DeltaCell, LayerCell, MambaCell, RemovalCell
from nestling.lab.model import AttentionBlock, RecurrentBlock
from nestling.memory.resized import create_sized

CAUSAL_SUFFIX = "_fwd"
MEMORY_PREFIX = "memory:"


def _official_mamba(dim: int, backend: str, taps: int = CONV_SIZE) -> Cell:
    return LayerCell(memory.Mamba2(dim, MambaCell.heads, MambaCell.state_size, 2, taps, backend), dim, backend)


CELLS: dict[str, Callable[..., Cell]] = {
    "deltanet": partial(DeltaCell, gated=False),
    "gated_deltanet": DeltaCell,
    "armed_gdn": partial(DeltaCell, taps=CONV_SIZE),
    "dg_rank": RemovalCell,
    "dg_diag": partial(RemovalCell, removes=False),
    "mamba2_ref": MambaCell,
    "mamba2_ref_noconv": partial(MambaCell, taps=1),
    "armed_deltanet": partial(DeltaCell, gated=False, taps=CONV_SIZE),
    "armed_dg_rank": partial(RemovalCell, taps=CONV_SIZE),
    "armed_dg_diag": partial(RemovalCell, removes=False, taps=CONV_SIZE),
    "mamba2_official": _official_mamba,
}
ATTENTION = ("attention", "attention_rotary", "transformer")


class BlockFactory(NamedTuple):
    """How to build one block of an arm, and whether its model has learned position embeddings."""

    block: Callable[[], nn.Module]
    positions: bool = True


def arm_names() -> list[str]:
    """List all arms. A registered memory whose name clashes with another arm's is listed as `memory:NAME`."""
    own = [*CELLS, *ATTENTION, "lstm"]
    return [*own, *(MEMORY_PREFIX + name if name in own else name for name in memory.names())]


def memory_name(arm: str) -> str | None:
    """Return the name of the registered memory that `arm` refers to, or None for one of the lab's own arms."""
    name = arm.removesuffix(CAUSAL_SUFFIX) if arm.removeprefix(MEMORY_PREFIX) not in memory.names() else arm
    if name in (*CELLS, *ATTENTION, "lstm"):
        return None
    if name.removeprefix(MEMORY_PREFIX) not in memory.names():
        raise InputError(f"unknown arm {arm!r}; choose from {', '.join(arm_names())}")
    return name.removeprefix(MEMORY_PREFIX)


def create_arm(
    arm: str,
    dim: int,
    heads: int | None,
    causal: bool,
    add_conv: bool,
    options: dict[str, Any],
    backend: str,
    mixer_size: int | None = None,
) -> BlockFactory:
    """An arm of width `dim`. `add_conv` gives it a short convolution, if it has none.

    With a `mixer_size`, a registered memory has that width, between linear maps from and to `dim`.
    """
    name = arm.removesuffix(CAUSAL_SUFFIX)
    registered = memory_name(arm)
    if registered:
        return _memory_arm(registered, dim, heads or 1, add_conv, options, backend, mixer_size)
    if mixer_size:
        raise InputError(f"the arm {arm!r} takes no mixer_size; registered memories do")
    if options or (heads and name not in ATTENTION):
        raise InputError(f"the arm {arm!r} takes no {'options' if options else 'heads'}; registered memories do")
    causal = causal or arm.endswith(CAUSAL_SUFFIX)
    if name in ATTENTION:
        if add_conv:
            raise InputError(f"add_conv cannot go with the arm {arm!r}")
        memory.Memory.head_size(dim, heads or 2)
        block = partial(AttentionBlock, dim, heads or 2, name == "attention_rotary", causal or name == "transformer")
        return BlockFactory(block, positions=name == "attention")
    if name == "lstm":
        return _layer_arm(partial(nn.LSTM, dim, dim, batch_first=True), dim, add_conv, backend)
    cell = partial(CELLS[name], dim, backend, **{"taps": CONV_SIZE} if add_conv else {})
    merged = not name.startswith("mamba")
    return BlockFactory(lambda: RecurrentBlock(dim, cell(), mirror=cell(), merged=merged, causal=causal))


def _memory_arm(
    name: str, dim: int, heads: int, add_conv: bool, options: dict[str, Any], backend: str, mixer_size: int | None
) -> BlockFactory:
    options = {"backend": backend} | options
    has_own_conv = "conv_size" in memory.option_names(name)
    if add_conv and has_own_conv:
        options["conv_size"] = CONV_SIZE
    layer = partial(create_sized, name, dim, mixer_size, heads, options)
    return _layer_arm(layer, dim, add_conv and not has_own_conv, backend)


def _layer_arm(layer: Callable[[], memory.Memory | nn.LSTM], dim: int, add_conv: bool, backend: str) -> BlockFactory:
    """Wrap a layer that reads forwards only. `add_conv` puts a convolution in front of it."""

    def block() -> RecurrentBlock:
        cell = LayerCell(layer(), dim, backend, CONV_SIZE if add_conv else 0)
        return RecurrentBlock(dim, cell, mirror=None, merged=False, causal=True)

    return BlockFactory(block)
