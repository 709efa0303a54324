"""The contract suite, for your own memories. It needs pytest."""

import pytest

pytest.register_assert_rewrite("nestling.testing.checks", "nestling.testing.contract")

from nestling.testing.cases import Case, cases_of  # noqa: E402
from nestling.testing.checks import relative_error  # noqa: E402
from nestling.testing.contract import MemoryContract  # noqa: E402

__all__ = ["Case", "MemoryContract", "cases_of", "relative_error"]
