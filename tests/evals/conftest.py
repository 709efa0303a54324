from tests.cli.conftest import cli  # noqa: F401
from tests.graft.conftest import base  # noqa: F401
