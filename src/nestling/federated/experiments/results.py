"""An experiment's scores, and its report."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nestling import stats
from nestling.federated.experiments.claims import CLAIMS, Claim, verdict
from nestling.report.pages import write_page
from nestling.report.plots import svg_lines
from nestling.report.tables import Table, with_interval

UNSEEN_GROUP = "unseen"
CHANCE = 0.25


@dataclass(frozen=True)
class ArmScores:
    """One graft's result on each test: correct or not, a stream's loss by bin, or None if it was not tested.

    A `window` of None is full attention.
    """

    arm: str
    owner: str | None
    values: list[Any]
    window: int | None = None


@dataclass(frozen=True)
class ArmTrial:
    """An arm at one point of its grid. `loss` is its mean over the held-out rows, or None if it failed or is untrained.

    `edges` names the settings of a chosen trial that lie at an end of the grid.
    """

    arm: str
    settings: dict[str, Any]
    loss: float | None = None
    rolled_back: int = 0
    is_chosen: bool = False
    edges: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ExperimentResults:
    """`tests` has the site and the group of each test."""

    experiment: str
    sizes: dict[str, Any]
    plan: dict[str, Any]
    tests: list[tuple[str, str]]
    marks: list[ArmScores]
    trials: list[ArmTrial] = field(default_factory=list)

    def by_row(self) -> dict[str, dict[int, Any]]:
        """Return each report row's mean score by test. The "alone" arm has two rows: own tests, and others' tests."""
        rows: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for scores in self.marks:
            for test, value in enumerate(scores.values):
                if value is None:
                    continue
                name = scores.arm
                if name == "alone":
                    name += ", own tests" if scores.owner == self.tests[test][0] else ", others' tests"
                rows[name][test].append(value)
        return {name: {test: np.mean(row[test], 0).tolist() for test in sorted(row)} for name, row in rows.items()}

    def indices(self, unseen: bool) -> list[int]:
        """The tests in the template that no client has, or all of the others."""
        return [test for test, (_, group) in enumerate(self.tests) if (group == UNSEEN_GROUP) == unseen]

    def attention(self, row: str) -> str:
        """How far the attention of a report's row reaches."""
        arm = row.partition(",")[0]
        window = next(scores.window for scores in self.marks if scores.arm == arm)
        return f"{window:,}" if window else "full"

    @property
    def is_stream(self) -> bool:
        return any(isinstance(value, list) for value in self.marks[0].values)


def tables(results: ExperimentResults) -> list[Table]:
    rows = results.by_row()
    if results.is_stream:
        scores = [_stream_table(results, rows)]
    else:
        scores = [_accuracy_table(results, rows), _client_table(rows, results.tests), _alone_table(results)]
    shown = [*scores, _claim_table(results, rows), _trial_table(results.trials)]
    return [table.without_empty_columns() for table in shown if table.rows]


def _accuracy_table(results: ExperimentResults, rows: dict[str, dict[int, Any]]) -> Table:
    seen = results.indices(unseen=False)
    groups = _indices_by_name([group for _, group in results.tests])
    columns = {"all": seen} | (groups if len(groups) > 1 else {})
    controls = [name for name in rows if name in ("mag", "fednl", "central")] or list(rows)[:1]
    cells = []
    for name, row in rows.items():
        shares = [_share(row, indices) for indices in columns.values()]
        gaps = ["" if name == control else _gap(rows[control], row, seen) for control in controls]
        cells.append([name, results.attention(name), *shares, *gaps])
    cells.append(["chance", "", *[f"{CHANCE:.1%}"] * len(columns), *[""] * len(controls)])
    header = ["arm", "attention", *(f"{name} ({len(indices)})" for name, indices in columns.items())]
    header += [f"{control} less this" for control in controls]
    note = "Brackets hold 95% intervals: Wilson's, or a bootstrap over tests. The differences are paired."
    return Table("Right answers", header, cells, note)


def _alone_table(results: ExperimentResults) -> Table:
    seen = results.indices(unseen=False)
    cells = []
    for scores in results.marks:
        if scores.arm == "alone":
            own = [test for test in seen if results.tests[test][0] == scores.owner]
            others = [test for test in seen if results.tests[test][0] != scores.owner]
            row = dict(enumerate(scores.values))
            shares = [_share(row, tests) for tests in (own, others, results.indices(unseen=True))]
            cells.append([str(scores.owner), *shares])
    return Table("Each site alone", ["site", "own tests", "others' tests", UNSEEN_GROUP], cells)


def _claim_table(results: ExperimentResults, rows: dict[str, dict[int, Any]]) -> Table:
    claims = CLAIMS[results.experiment] if "mag" in rows else []
    cells = [[claim.text, *_judge(claim, results, rows)] for claim in claims]
    note = "The lead is paired, and above zero where it favours mag. A verdict needs its whole 95% interval to agree."
    return Table("The paper's claims", ["claim", "mag's lead", "verdict"], cells, note)


def _judge(claim: Claim, results: ExperimentResults, rows: dict[str, dict[int, Any]]) -> tuple[str, str]:
    """Return the lead of the paper's design over the claim's rival, and the verdict."""
    if claim.rival not in rows:
        return "", f"not tested: add the arm {claim.rival}"
    if results.attention(claim.rival) != results.attention("mag"):
        return "", "not tested: the attention spans differ; add --window none"
    ours = rows["mag"]
    theirs = rows[claim.rival]
    tests = [test for test in results.indices(claim.on_unseen) if test in ours and test in theirs]
    leads = [claim.merit(ours[test]) - claim.merit(theirs[test]) for test in tests]
    if not leads:
        return "", "not tested: there are no such tests"
    interval = stats.t_interval(leads) if results.is_stream else stats.mean_interval(leads)
    return with_interval(fmean(leads), interval, claim.form), verdict(interval, claim.margin)


def _trial_table(trials: list[ArmTrial]) -> Table:
    cells = []
    for trial in trials:
        if trial.settings or trial.rolled_back:
            settings = ", ".join(f"{name}={value}" for name, value in trial.settings.items())
            loss = "failed" if trial.loss is None else f"{trial.loss:.4f}"
            choice = f"yes, at the edge of {', '.join(trial.edges)}" if trial.edges else "yes" * trial.is_chosen
            cells.append([trial.arm, settings, loss, str(trial.rolled_back or ""), choice])
    note = "Each arm is tested with the trial of the lowest held-out loss. If that lies at an edge, widen the grid."
    return Table("Trials", ["arm", "settings", "held-out loss", "rounds rolled back", "chosen"], cells, note)


def _client_table(rows: dict[str, dict[int, Any]], tests: list[tuple[str, str]]) -> Table:
    sites = _indices_by_name([site for site, _ in tests])
    cells = []
    for name, row in rows.items():
        without_intervals = [_share(row, indices).partition(" ")[0] for indices in sites.values()]
        cells.append([name, *without_intervals])
    return Table("By client", ["arm", *sites], cells)


def _indices_by_name(names: list[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[name].append(index)
    return indices


def write_report(path: Path, results: ExperimentResults) -> None:
    curves = {name: _curve(row) for name, row in results.by_row().items()} if results.is_stream else {}
    lines = {name: [(number + 1.0, loss) for number, loss in enumerate(curve)] for name, curve in curves.items()}
    charts = {"Loss along the stream": svg_lines(lines, x_label="bin of 1,024 tokens", y_label="loss")} if lines else {}
    write_page(path, "tables.html", title=f"Federated {results.experiment}", tables=tables(results), charts=charts)


def _share(row: dict[int, Any], tests: list[int]) -> str:
    values = [row[test] for test in tests if test in row]
    if not values:
        return ""
    is_count = set(values) <= {0, 1}
    interval = stats.rate_interval(round(sum(values)), len(values)) if is_count else stats.mean_interval(values)
    return with_interval(fmean(values), interval, ".1%")


def _gap(first: dict[int, Any], second: dict[int, Any], tests: list[int]) -> str:
    gaps = [first[test] - second[test] for test in tests if test in first and test in second]
    return with_interval(fmean(gaps), stats.mean_interval(gaps), "+.1%") if gaps else ""


def _curve(row: dict[int, Any]) -> list[float]:
    return [fmean(bins[at] for bins in row.values() if at < len(bins)) for at in range(max(map(len, row.values())))]


def _stream_table(results: ExperimentResults, rows: dict[str, dict[int, Any]]) -> Table:
    cells = []
    for name, row in rows.items():
        means = [fmean(bins) for bins in row.values()]
        curve = _curve(row)
        interval = stats.t_interval(means)
        perplexity = with_interval(_exp(fmean(means)), interval and (_exp(interval[0]), _exp(interval[1])), ".2f")
        along = [f"{curve[0]:.3f}", f"{curve[-1]:.3f}", f"{curve[-1] / curve[0] - 1:+.1%}"]
        cells.append([name, results.attention(name), perplexity, *along])
    note = "Brackets hold Student's 95% intervals over streams. The paper reports the change, but not the losses."
    return Table("Streams", ["arm", "attention", "perplexity", "first bin's loss", "last bin's", "change"], cells, note)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))
