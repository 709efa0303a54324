"""The test module that `nestling check-gpu` hands to pytest."""

from collections.abc import Iterator
from dataclasses import replace

import pytest

from nestling.ops.cuda.tuning import untuned
from nestling.testing import ON_CUDA, MemoryContract, cases_of

_LARGE_STATES = (1e2, 1e6)  # Their keys are not of length one.


@pytest.fixture(autouse=True)
def _without_tuning() -> Iterator[None]:
    with untuned():
        yield


class TestCuda(MemoryContract):
    device = "cuda"
    cases = tuple(
        replace(
            cases_of(name, largest_state=_LARGE_STATES if name in ("mamba2", "rwkv7") else (1e2, 1e4))[0],
            backend="cuda",
        )
        for name in ON_CUDA
    )
