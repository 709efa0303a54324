"""Language models made of memories and continuum levels. Importing this registers them with the Auto classes."""

from transformers import AutoConfig, AutoModelForCausalLM

from nestling.models.cache import NestlingCache
from nestling.models.config import NestlingConfig
from nestling.models.loading import fingerprint, load
from nestling.models.model import NestlingForCausalLM, cache_bytes

AutoConfig.register(NestlingConfig.model_type, NestlingConfig)
AutoModelForCausalLM.register(NestlingConfig, NestlingForCausalLM)

__all__ = ["NestlingCache", "NestlingConfig", "NestlingForCausalLM", "cache_bytes", "fingerprint", "load"]
