"""Memory grafted onto a frozen pretrained model."""

from nestling.models.graft.config import GraftConfig
from nestling.models.graft.making import graft
from nestling.models.graft.model import GraftForCausalLM

__all__ = ["GraftConfig", "GraftForCausalLM", "graft"]
