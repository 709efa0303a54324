"""What a graft is measured against: its backbone without some of the parts that learn."""

import copy
from typing import cast

from nestling.models.cache import NestlingCache
from nestling.models.graft.gating import GatePath
from nestling.models.graft.model import GraftForCausalLM


def bare_backbone(model: GraftForCausalLM, window: int | None) -> GraftForCausalLM:
    """The pretrained model alone, under this window and the graft's sinks. None gives full attention."""
    return model.variant(window=window, memory=None, lora_rank=None, levels=())


def without_writes(model: GraftForCausalLM) -> GraftForCausalLM:
    """The graft with a memory that stays empty. Above the layers, that is the same as having none."""
    if not model.paths:
        return model.variant(memory=None)
    other = model.variant(memory=model.config.memory)
    other.paths = copy.deepcopy(model.paths)
    for path in other.paths:
        cast(GatePath, path).writes = False
    return other


def window_cache(model: GraftForCausalLM, cache: NestlingCache) -> NestlingCache:
    """The window that `cache` holds, as a cache of the bare backbone."""
    bare = NestlingCache(cache.states[: model.config.num_hidden_layers], None, cache.rows, cache.bounded)
    bare.length = cache.length
    return bare
