"""A table's config: its rows, its columns and the terms that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from nestling import memory
from nestling.errors import InputError, check_choice, check_count
from nestling.lab.memory_table.columns import Column, create_column
from nestling.lab.memory_table.rows import Row
from nestling.training.config_file import check_keys, check_types, plain_keys

_LIMITS = {"state": 1 << 24, "width": 4096, "seeds": 100, "steps": 10**9}
# A whole table is about 1,400 runs, so each gets a few seconds: enough for the quicker memories to learn the task.
_PROBE = {"steps": 400, "lr": 1e-2, "test_examples": 256}
_RECALL = _PROBE | {"steps": 500, "lr": 6e-3, "shuffled": True, "stop_at": 0.99}
_LANGUAGE = {
    "config": {"hidden_size": 48, "num_hidden_layers": 1},
    "parameters": 120_000,
    "batch_size": 4,
    "length": 256,
}

COLUMNS: dict[str, dict[str, Any]] = {
    "mqar": _RECALL | {"task": "mqar", "pairs": 8, "queries": 8, "batch_size": 32},
    "needle": _RECALL | {"task": "haystack", "pairs": 1, "length": 32, "batch_size": 48},
    "multi_key": _RECALL | {"task": "haystack", "pairs": 4, "queries": 4, "length": 32, "batch_size": 40},
    "mad_recall": _PROBE | {"task": "mad_recall", "batch_size": 8},
    "mad_noisy_recall": _PROBE | {"task": "mad_noisy_recall", "batch_size": 8},
    "mad_fuzzy_recall": _PROBE | {"task": "mad_fuzzy_recall", "vocabulary": 9, "length": 48, "batch_size": 16},
    "mad_selective_copy": _PROBE | {"task": "mad_selective_copy", "pairs": 6, "length": 48, "batch_size": 20},
    "mad_compression": _PROBE | {"task": "mad_compression", "vocabulary": 8, "length": 16, "batch_size": 32},
    "mad_memorisation": _PROBE | {"task": "mad_memorisation", "steps": 60, "batch_size": 24},
    "parity": _PROBE | {"task": "parity", "length": 16, "batch_size": 32},
    "qa1": {"task": "qa1", "steps": 500, "length": 128, "test_length": 256, "lr": 6e-3},
    "perplexity": _LANGUAGE | {"task": "perplexity", "steps": 300, "valid_tokens": 16_384, "lr": 1.5e-2},
    "tokens_per_second": _LANGUAGE | {"task": "speed", "length": 2048},
}
"""The columns of a table whose config has none."""


@dataclass(frozen=True, kw_only=True)
class TablePlan:
    """The contents of a table's config file. docs/lab.md describes each key."""

    title: str = "All memories at matched state"
    memories: tuple[str, ...] | None = None
    variants: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=lambda: COLUMNS)
    only: tuple[str, ...] | None = None
    state: int = 5200
    width: int | None = None
    against: str | None = None
    seeds: int = 3
    steps: int | None = None
    device: str | None = None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "TablePlan":
        """A plan from its keys, refusing any other."""
        check_keys(options, [one.name for one in fields(cls)], "a table")
        if "state" in options and "width" in options:
            raise InputError("the rows can have the same state or the same width, but not both")
        return cls(**options)

    def __post_init__(self) -> None:
        check_types(self)
        for name, largest in _LIMITS.items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), largest)
        if not all(isinstance(table, dict) for table in (*self.variants.values(), *self.columns.values())):
            raise InputError("variants and columns must be tables, as in [variants.NAME] and [columns.NAME]")
        for name in self.only or ():
            check_choice("column", name, self.columns)
        if not self.columns or not self._row_names():
            raise InputError("a table needs at least one row and one column")
        if self.against is not None:
            check_choice("against", self.against, self._row_names())

    def _row_names(self) -> Sequence[str]:
        return list(dict.fromkeys([*(memory.names() if self.memories is None else self.memories), *self.variants]))

    def create_rows(self) -> list[Row]:
        """The memories as they come, and then the variants."""
        rows = []
        for name in self._row_names():
            variant = plain_keys(self.variants.get(name, {}))
            check_keys(variant, ("mixer", "options"), f"the variant {name!r}")
            mixer = variant.get("mixer", name)
            options = variant.get("options", {})
            if not isinstance(mixer, str) or not isinstance(options, dict):
                raise InputError(f"the variant {name!r} needs a memory's name as mixer, and a table as options")
            if self.width:
                rows.append(Row(name, mixer, options, self.width))
            else:
                rows.append(Row.matched(name, mixer, options, self.state))
        return rows

    def create_columns(self) -> list[Column]:
        changes = {name: getattr(self, name) for name in ("steps", "device") if getattr(self, name) is not None}
        names = dict.fromkeys(self.only or self.columns)
        return [create_column(name, plain_keys(self.columns[name]) | changes) for name in names]
