"""Advice on mixing a user's own labelled sources."""

from nestling.theory.mixing.advice import Advice, advise
from nestling.theory.mixing.sources import Labelled, read_sources

__all__ = ["Advice", "Labelled", "advise", "read_sources"]
