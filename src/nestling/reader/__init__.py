"""Reading text of any length in fixed memory, and keeping what was learned in a file."""

from nestling.reader.inspection import inspect
from nestling.reader.learning.pupil import Learned
from nestling.reader.learning.teaching import Teaching
from nestling.reader.reader import Reader
from nestling.reader.reading import Reading
from nestling.reader.studying.asking import Answer
from nestling.reader.studying.student import SelfTest, Studied, Studying
from nestling.reader.trace import Trace

__all__ = ["Answer", "Learned", "Reader", "Reading", "SelfTest", "Studied", "Studying", "Teaching", "Trace", "inspect"]
