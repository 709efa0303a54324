"""Line plots, drawn without pyplot so that they need no display and touch no global state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from markupsafe import Markup

from nestling.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Points = Sequence[tuple[float, float]]

_MAX_MARKED_POINTS = 40


def plot_lines(path: Path, lines: Mapping[str, Points], *, x_label: str, y_label: str) -> None:
    """Draw named lines of (x, y) points, in the image format that `path` ends with."""
    with atomic_write(path) as temporary:
        _draw(lines, x_label, y_label, (7, 4)).savefig(temporary)


def svg_lines(lines: Mapping[str, Points], *, x_label: str, y_label: str, log_x: bool = False) -> Markup:
    """The same, to be set into a page."""
    text = StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    _draw(lines, x_label, y_label, (9, max(3, 0.4 * len(lines))), log_x).savefig(text, format="svg", metadata=blank)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _draw(
    lines: Mapping[str, Points], x_label: str, y_label: str, size: tuple[float, float], log_x: bool = False
) -> Figure:
    from matplotlib.figure import Figure  # slow to import, and needed only when a job ends

    figure = Figure(figsize=size, dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, xscale="log" if log_x else "linear")
    for points in lines.values():
        marker = "o" if len(points) <= _MAX_MARKED_POINTS else None
        axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, markersize=4, linewidth=1)
    axes.grid(alpha=0.3)
    for text in axes.legend(axes.lines, list(lines), loc="best").get_texts():
        text.set_parse_math(False)  # A name may hold dollar signs.
    return figure
