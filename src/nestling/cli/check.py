"""`nestling check`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from nestling.cli.options import parse_assignments
from nestling.errors import needs_extra


def check(
    memory: Annotated[str, Argument(help="A registered memory, such as one from --plugin.")],
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="An option of the memory. Repeatable.")
    ] = None,
) -> None:
    """Run the contract of every memory on one. Exits with 1 if it breaks a rule."""
    with needs_extra("test", "the contract suite"):
        import pytest
    from nestling import testing

    chosen: dict[str, Any] = (parse_assignments(assignments) or {}) | {"name": memory}
    testing.cases_of(**chosen)  # A wrong name or option is the user's mistake, and no failed test.
    os.environ["NESTLING_CHECK"] = json.dumps(chosen)
    suite = Path(testing.__file__).with_name("named.py")
    isolated = ["-c", os.devnull, f"--rootdir={suite.parent}", "--noconftest", "-p", "no:cacheprovider"]
    raise typer.Exit(int(pytest.main([str(suite), "-q", "--tb=short", *isolated]) != 0))
