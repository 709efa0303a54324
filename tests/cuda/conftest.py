import pytest
import torch

from tests.cli.conftest import cli, model  # noqa: F401
from tests.learning.conftest import base  # noqa: F401

pytest.importorskip("nestling.ops.cuda.deep")


@pytest.fixture(autouse=True)
def pretend_macos(monkeypatch):
    """Torch 2.9's autocast asks the pretend device for its system's version."""
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
