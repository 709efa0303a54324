import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # A name that is no folder is looked for on the hub.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--build", action="append", help="run tests/ops on this build of tests/ops/foreign_build.py")
