import pytest

from tests.cli.conftest import cli, model  # noqa: F401
from tests.learning.conftest import base  # noqa: F401

pytest.importorskip("nestling.ops.cuda.deep")
