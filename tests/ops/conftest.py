import pytest

from nestling.ops.native import loader
from tests.ops.foreign_build import BUILDS, ForeignKernels


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--build")
        metafunc.parametrize("backend", chosen or ["torch", *loader.instruction_sets()], indirect=True)


@pytest.fixture(scope="session")
def foreign_kernels(tmp_path_factory):
    built = {}

    def get(name):
        if name not in built:
            built[name] = ForeignKernels(BUILDS[name], tmp_path_factory.mktemp(name))
        return built[name]

    yield get
    for kernels in built.values():
        kernels.close()


@pytest.fixture
def backend(request, monkeypatch, foreign_kernels):
    """`torch`, or `native` with one build of the kernels swapped in."""
    if request.param == "torch":
        return "torch"
    kernels = foreign_kernels(request.param) if request.param in BUILDS else loader.load(request.param)
    monkeypatch.setattr(loader, "kernels", kernels)
    return "native"
