"""Text that every Python installation has."""

import sys
import sysconfig
from pathlib import Path


def builtin_files() -> list[Path]:
    """The standard library's single-file modules, without its packages: about 4 MB of code and English."""
    folder = Path(sysconfig.get_path("stdlib"))
    return sorted(path for path in folder.glob("*.py") if path.stem in sys.stdlib_module_names)
