"""Reading text of any length in fixed memory, and keeping what was learned in a file."""

from nestling.reader.inspection import inspect
from nestling.reader.reader import Reader
from nestling.reader.reading import Reading
from nestling.reader.trace import Trace

__all__ = ["Reader", "Reading", "Trace", "inspect"]
