from nestling.models import NestlingConfig, NestlingForCausalLM  # noqa: F401
