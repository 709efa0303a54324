"""Timings and peak memory of Nestling beside its baselines and peers."""

from nestling.bench.report import save, table
from nestling.bench.runner import machine, run
from nestling.bench.suites import SUITES, choose

__all__ = ["SUITES", "choose", "machine", "run", "save", "table"]
