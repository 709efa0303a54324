import pytest

from nestling import ops
from nestling.bench import suites, timing


@pytest.fixture(autouse=True)
def small_and_harmless(monkeypatch):
    """One call a sample, tiny models, and no process-wide tuning to leak into other tests."""
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(ops, "tune_process", lambda: None)
    for sizes in (suites.TRAINED_MODEL, suites.SMALL_MODEL):
        for name, value in {
            "vocab_size": 64,
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }.items():
            monkeypatch.setitem(sizes, name, value)
