"""Tuning each method on one exam, and sitting another."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from nestling import stats
from nestling.data.facts import Exam, invent
from nestling.errors import InputError
from nestling.evals.continual.learners import Workbench
from nestling.evals.continual.methods import open_bench
from nestling.evals.study.marking import is_right, overlap, read_exam
from nestling.evals.study.methods import METHODS
from nestling.models.level_config import check_count
from nestling.reader.learning.teaching import Progress, Teaching
from nestling.reader.studying.student import Studying
from nestling.report.tables import Table, with_interval
from nestling.training.sweep import Result, Run, sweep

_TUNING_DOCUMENTS, _MOST_DOCUMENTS = 10, 10_000


@dataclass(frozen=True)
class MethodResult:
    """`right` and `f1` have a mark for each question of every draw. The costs are means over the draws."""

    title: str
    chosen: dict[str, Any]
    accuracy: list[float]
    right: list[bool]
    f1: list[float]
    seconds: float
    bytes: float
    tokens_per_question: float


@dataclass(frozen=True)
class StudyResults:
    documents: int
    methods: dict[str, MethodResult]

    def table(self) -> Table:
        rows = [
            [
                x.title,
                with_interval(fmean(x.right), stats.rate_interval(sum(x.right), len(x.right)), ".1%"),
                with_interval(fmean(x.f1), stats.mean_interval(x.f1), ".1%"),
                *(f"{x.seconds:,.0f}", f"{x.bytes:,.0f}", f"{x.tokens_per_question:.0f}"),
                ", ".join(f"{name} {value}" for name, value in x.chosen.items()),
            ]
            for x in self.methods.values()
        ]
        header = ["method", "right", "F1", "seconds to study", "bytes kept", "tokens a question", "settings"]
        note = "A right answer has at most ten words, and holds the value and no rival. Brackets hold 95% intervals."
        return Table(f"Questions about {self.documents:,} documents", header, rows, note)


def study_exam(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    tune: str | os.PathLike[str] | None = None,
    documents: int = 20,
    draws: int = 1,
    methods: Sequence[str] | None = None,
    device: str = "auto",
    progress: Progress = lambda description, share: None,
    **studying: Any,
) -> StudyResults:
    """On `file`, or on `draws` sets of invented `documents`. Baselines are tuned on `tune`, or on other kinds."""
    for name, count in (("documents", documents), ("draws", draws)):
        check_count(name, count)
    if documents * draws > _MOST_DOCUMENTS:
        raise InputError(f"there can be {_MOST_DOCUMENTS:,} invented documents in all, not {documents * draws:,}")
    for name in set(methods or ()) - METHODS.keys():
        raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    settings = Studying(**studying)
    tests = [read_exam(Path(file))] if file else [invent(documents, "test", seed) for seed in range(draws)]
    tuning = read_exam(Path(tune)) if tune else invent(_TUNING_DOCUMENTS, "tune")
    exams = {hashlib.sha256(json.dumps(exam).encode()).hexdigest(): exam for exam in (tuning, *tests)}
    bench, identity = open_bench(model, Teaching(depth=settings.depth), device)

    def sit(name: str, sittings: list[tuple[Exam, Any]]) -> list[Result]:
        keys = [next(key for key in exams if exams[key] == exam) for exam, _ in sittings]
        runs = [
            Run(name, identity | {"method": name, "exam": key, "options": dict(x)})
            for key, (_, x) in zip(keys, sittings, strict=True)
        ]
        return sweep(partial(_sit, bench, exams), runs, Path(out) / "runs", progress=progress)

    results = {}
    for name in methods or METHODS:
        candidates = [asdict(settings)] if name == "study" else METHODS[name].candidates
        valid = [fmean(x["f1"]) for x in sit(name, [(tuning, x) for x in candidates])] if candidates[1:] else [0.0]
        best = dict(candidates[valid.index(max(valid))])
        sat = sit(name, [(exam, best) for exam in tests])
        marks: dict[str, Any] = {key: [mark for one in sat for mark in one[key]] for key in ("right", "f1")}
        marks |= {key: fmean(one[key] for one in sat) for key in ("seconds", "bytes", "tokens_per_question")}
        accuracy = [fmean(one["right"]) for one in sat]
        results[name] = MethodResult(METHODS[name].title, best if candidates[1:] else {}, accuracy, **marks)
    return StudyResults(len(tests[0].notes), results)


def _sit(bench: Workbench, exams: dict[str, Exam], settings: dict[str, Any], _: Path, progress: Progress) -> Result:
    bench.progress, exam = progress, exams[settings["exam"]]
    sat = METHODS[settings["method"]].sit(bench, exam, **settings["options"])
    texts = [answer.text for answer in sat.answers]
    marks = {"right": list(map(is_right, texts, exam.questions)), "f1": list(map(overlap, texts, exam.questions))}
    return marks | {
        "answers": sat.answers,
        "seconds": sat.seconds,
        "bytes": sat.bytes,
        "tokens_per_question": sat.tokens / len(texts),
    }
