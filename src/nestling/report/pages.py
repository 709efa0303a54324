"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nestling.files import atomic_write


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill one of the templates beside this file, and save it."""
    pages = Environment(loader=PackageLoader("nestling.report"), autoescape=True, undefined=StrictUndefined)
    with atomic_write(path) as temporary:
        temporary.write_bytes(pages.get_template(template).render(**values).encode(errors="replace"))
