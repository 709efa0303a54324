import pytest
import torch

from tests.cli.conftest import cli  # noqa: F401
from tests.graft.tiny import save_pretrained


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    torch.manual_seed(0)
    return save_pretrained(tmp_path_factory.mktemp("base"), chat=True)
