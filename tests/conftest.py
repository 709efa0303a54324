import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--build", action="append", help="run tests/ops on this build of tests/ops/foreign_build.py")
