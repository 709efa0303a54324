"""Line plots, drawn without pyplot so that they need no display and touch no global state."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nestling.files import atomic_write

_MAX_MARKED_POINTS = 40


def plot_lines(path: Path, lines: Mapping[str, Sequence[tuple[float, float]]], *, x_label: str, y_label: str) -> None:
    """Draw named lines of (x, y) points, in the image format that `path` ends with."""
    from matplotlib.figure import Figure  # slow to import, and needed only when a job ends

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    for label, points in lines.items():
        marker = "o" if len(points) <= _MAX_MARKED_POINTS else None
        axes.plot([x for x, _ in points], [y for _, y in points], label=label, marker=marker, markersize=4, linewidth=1)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    with atomic_write(path) as temporary:
        figure.savefig(temporary)
