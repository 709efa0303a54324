from nestling.models import GraftConfig, GraftForCausalLM  # noqa: F401
