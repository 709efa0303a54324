"""How a long job reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Takes a description of the current stage, and the share of it that is done."""


def silent(description: str, share: float) -> None:
    """The `Progress` that shows nothing."""
