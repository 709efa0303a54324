"""Tables of text, for a terminal or a page."""

from typing import NamedTuple


class Table(NamedTuple):
    """Cells under a header, with a title above and a note below."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        header, *rows = ([row[index] for index in kept] for row in (self.header, *self.rows))
        return self._replace(header=header, rows=rows)


def with_interval(value: float, interval: tuple[float, float] | None, form: str) -> str:
    """`value [low, high]`, each in the format `form`."""
    return f"{value:{form}}" + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")
