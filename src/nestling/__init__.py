"""Language models that keep learning while they read."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nestling.models import load
    from nestling.models.graft import graft
    from nestling.reader import Reader

__all__ = ["Reader", "graft", "load"]
__version__ = "0.1.0"

# Names resolve on first use, so that `nestling --help` does not wait for torch.
_HOMES = {"Reader": "reader", "graft": "models.graft", "load": "models"}
_PACKAGES = ("errors", "evals", "lab", "memory", "models", "ops", "optim", "reader", "stats", "theory", "training")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"nestling.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"nestling.{name}")
    raise AttributeError(f"module 'nestling' has no attribute {name!r}")
