"""The optimisers of Nested Learning, as ordinary `torch.optim.Optimizer`s."""

from nestling.optim.deep_momentum import DeepMomentum
from nestling.optim.dgd import DGD
from nestling.optim.groups import sort_parameters
from nestling.optim.m3 import M3
from nestling.optim.momentum import DeltaMomentum, PreconditionedMomentum

__all__ = ["DGD", "M3", "DeepMomentum", "DeltaMomentum", "PreconditionedMomentum", "sort_parameters"]
