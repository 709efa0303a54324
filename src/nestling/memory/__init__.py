"""Sequence layers under one contract: `y, state = layer(x, state, mask, reset)`."""

from nestling.memory.attention import Attention, WindowAttention
from nestling.memory.base import Memory
from nestling.memory.gated_delta import GatedDelta
from nestling.memory.hope import Hope
from nestling.memory.registry import create, names, register
from nestling.memory.state import State
from nestling.memory.titans import Titans

__all__ = [
    "Attention",
    "GatedDelta",
    "Hope",
    "Memory",
    "State",
    "Titans",
    "WindowAttention",
    "create",
    "names",
    "register",
]
