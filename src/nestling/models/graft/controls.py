"""What a graft is measured against: its backbone with none of the parts that learn."""

from nestling.models.cache import NestlingCache
from nestling.models.graft.model import GraftForCausalLM


def bare_backbone(model: GraftForCausalLM, window: int | None) -> GraftForCausalLM:
    """The pretrained model alone, under this window and the graft's sinks. None gives full attention."""
    return model.variant(window=window, memory=None, lora_rank=None, levels=())


def window_cache(model: GraftForCausalLM, cache: NestlingCache) -> NestlingCache:
    """The window that `cache` holds, as a cache of the bare backbone."""
    bare = NestlingCache(cache.states[: model.config.num_hidden_layers], None, cache.rows, cache.bounded)
    bare.length = cache.length
    return bare
