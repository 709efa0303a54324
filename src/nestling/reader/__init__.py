"""Reading text of any length in fixed memory, and keeping what was learned in a file."""

from nestling.reader.reader import Reader
from nestling.reader.reading import Reading

__all__ = ["Reader", "Reading"]
