"""`nestling lab`."""

from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from nestling.cli.inputs import Encoding
from nestling.cli.options import (
    Assignments,
    ConfigFile,
    Device,
    Levels,
    Workers,
    parse_assignments,
    parse_levels,
    parse_list,
    parse_numbers,
)
from nestling.cli.output import JsonFlag, print_json, print_tables, progress_bar, say
from nestling.cli.process import prepare_process
from nestling.cli.train import parse_mixer, resume_hint
from nestling.errors import InputError
from nestling.outputs import PAGE, check_output_folder

if TYPE_CHECKING:
    from nestling.lab import Report

app = typer.Typer(help="Train small models, to compare memories and see why one fails.", rich_markup_mode=None)

Out = Annotated[Path, Option(metavar="DIR", help="The folder for the results. Run again to resume.")]
Steps = Annotated[int | None, Option(help="Optimiser steps.")]
BatchSize = Annotated[int | None, Option(help="Examples in a step.")]
Seeds = Annotated[int | None, Option(min=1, help="How many seeds, from 0.")]
Causal = Annotated[bool, Option("--causal", help="Read forwards only, as registered memories always do.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any other setting, such as layers=2 or options.chunk_size=1."),
]


@app.command()
def run(
    task: Annotated[str, Argument(help="mqar, haystack, collision, s5, parity, ...; see `nestling lab list`.")],
    arm: Annotated[str, Option(help="armed_gdn, deltanet, attention, ..., or any registered memory.")],
    out: Out,
    pairs: Annotated[int | None, Option(help="Key-value pairs.")] = None,
    length: Annotated[int | None, Option(help="Tokens in an example.")] = None,
    queries: Annotated[int | None, Option(help="Keys that are asked.")] = None,
    curriculum: Annotated[str | None, Option(help="none (the default), uniform, ramp or gated.")] = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    lr: Annotated[str | None, Option(help="The learning rate, or several to choose from: 0.001,0.003")] = None,
    seeds: Seeds = None,
    causal: Causal = False,
    assignments: Settings = None,
    workers: Workers = 1,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Train one arm on one task. Whatever is left out is as published."""
    flags: dict[str, Any] = {"pairs": pairs, "length": length, "queries": queries, "curriculum": curriculum}
    flags["lr"] = None if lr is None else parse_numbers("--lr", lr, float)
    config = {"title": f"{arm} on {task}", "task": task.lower(), "arm": arm}
    report = _sweep(
        config, out, "report", workers, _changes(steps, batch_size, seeds, causal, assignments, device, **flags)
    )
    from nestling.lab import page

    if as_json and len(report.outcomes) == 1:
        print_json(page.outcome_json(*report.outcomes.values()))
    else:
        _print_report(report, out / "report.html", as_json)


@app.command()
def sweep(
    config: Annotated[Path, Argument(help="A TOML file of cases and claims.")],
    out: Out,
    steps: Steps = None,
    batch_size: BatchSize = None,
    seeds: Seeds = None,
    causal: Causal = False,
    assignments: Settings = None,
    workers: Workers = 1,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Run arms, seeds and learning rates from a config file. Flags override it for every case."""
    report = _sweep(config, out, config.stem, workers, _changes(steps, batch_size, seeds, causal, assignments, device))
    _print_report(report, out / f"{config.stem}.html", as_json)


@app.command()
def diagnose(
    memory: Annotated[str, Argument(help="A registered memory, or any other arm.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the runs here, so that it can resume.")] = None,
    probes: Annotated[
        str | None, Option(help="Only these: capacity,distance,interference,overwriting,state-tracking")
    ] = None,
    steps: Steps = None,
    seeds: Seeds = None,
    assignments: Settings = None,
    workers: Workers = 1,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Find why a memory fails to recall, and which change fixes it."""
    chosen = [name.replace("-", " ").replace("_", " ") for name in parse_list(probes or "")]
    changes = _changes(steps, None, seeds, False, assignments, device)
    prepare_process()
    from nestling import lab

    with progress_bar() as update, TemporaryDirectory() as scratch:
        found = lab.diagnose(memory, out or scratch, chosen, workers=workers, progress=update, **changes)
    if as_json:
        print_json(asdict(found) | {"summary": " ".join(found.sentences())})
    else:
        print_tables([found.table()])
        say("\n".join(found.sentences()))


@app.command()
def babilong(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the model.")],
    files: Annotated[list[Path] | None, Argument(help="Books to put between the facts, or folders of them.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
    config_file: ConfigFile = None,
    task: Annotated[
        str | None, Option(help="qa1 (the default), qa2, qa3, qa4 or qa5. Each has its own budget.")
    ] = None,
    mixer: Annotated[str | None, Option(help="hope (the default), any other memory, or a list of them.")] = None,
    levels: Levels = None,
    config: Assignments = None,
    vocab_size: Annotated[int | None, Option(help="How many words the model knows.")] = None,
    steps: Steps = None,
    minutes: Annotated[float | None, Option(help="Train for this long, fitting the schedule to the time.")] = None,
    length: Annotated[int | None, Option(help="The longest example of the curriculum, in tokens.")] = None,
    batch_size: Annotated[int | None, Option(help="Examples in a step, at least.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the initial weights and the examples.")] = None,
    device: Annotated[str | None, Option(help="auto (the default), cpu, cuda, cuda:1, ...")] = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model to answer bAbI's questions across FILES, for `nestling eval babilong`."""
    options: dict[str, Any] = {name: value for name, value in context.params.items() if name != "as_json"}
    options.update(files=files or (), mixer=parse_mixer(mixer), levels=parse_levels(levels))
    options.update(config=parse_assignments(config))
    prepare_process()
    from nestling import lab

    with resume_hint("nestling lab babilong", out), progress_bar() as update:
        result = lab.train_babilong(**options, progress=update)
    if as_json:
        print_json(asdict(result))
    else:
        say(f"Trained {result.parameters:,} parameters on {result.tokens:,} tokens in {result.steps:,} steps.")
        say(f"Validation: {result.valid_accuracy:.1%} right.")
        say(f"The model and its log are in {out}")


@app.command()
def table(
    out: Out,
    files: Annotated[list[Path] | None, Argument(help="Books to train on, for BABILong and perplexity.")] = None,
    test: Annotated[list[Path] | None, Option(help="A file or folder of other books to score on. Repeatable.")] = None,
    babi: Annotated[Path | None, Option(metavar="DIR", help="The folder of bAbI's test files.")] = None,
    config_file: ConfigFile = None,
    memories: Annotated[str | None, Option(help="Only these rows: hope,titans,...")] = None,
    columns: Annotated[str | None, Option(help="Only these columns: mqar,qa1,perplexity,...")] = None,
    state: Annotated[int | None, Option(help="The numbers in each layer's state (5,200 by default).")] = None,
    width: Annotated[int | None, Option(help="Give every row this width, in place of the same state.")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps, in place of each column's own.")] = None,
    seeds: Seeds = None,
    workers: Workers = 1,
    device: Device = "auto",
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare all registered memories, at matched state and with equal tuning."""
    options: dict[str, Any] = {"config_file": config_file, "state": state, "width": width}
    options.update(steps=steps, seeds=seeds)
    options["memories"] = None if memories is None else [name.strip() for name in memories.split(",")]
    options["only"] = None if columns is None else [name.strip() for name in columns.split(",")]
    options["device"] = None if device == "auto" else device
    prepare_process()
    from nestling import lab
    from nestling.lab.memory_table.page import tables

    with progress_bar() as update:
        found = lab.table(files or (), out=out, test=test or (), babi=babi, workers=workers, progress=update, **options)
    if as_json:
        print_json(asdict(found))
    else:
        print_tables(tables(found))
        say(f"The page is {out / 'table.html'}")


@app.command("list")
def list_names(as_json: JsonFlag = False) -> None:
    """Name the tasks and the arms."""
    from nestling.lab import arm_names
    from nestling.lab.probes import TASKS

    if as_json:
        print_json({"tasks": list(TASKS), "arms": arm_names()})
    else:
        say(f"Tasks: {', '.join(TASKS)}\nArms: {', '.join(arm_names())}")


def _changes(
    steps: int | None,
    batch_size: int | None,
    seeds: int | None,
    causal: bool,
    assignments: list[str] | None,
    device: str,
    **more: Any,
) -> dict[str, Any]:
    flags = {"steps": steps, "batch_size": batch_size, "seeds": seeds, "causal": causal or None} | more
    flags["device"] = None if device == "auto" else device
    assigned = parse_assignments(assignments) or {}
    reserved = assigned.keys() & {"config", "out", "workers", "progress", "arm", "probes"}
    if reserved:
        raise InputError(f"--set cannot give {min(reserved)}")
    return assigned | {name: value for name, value in flags.items() if value is not None}


def _sweep(config: Path | dict[str, Any], out: Path, page_name: str, workers: int, changes: dict[str, Any]) -> "Report":
    check_output_folder(out, {f"{page_name}.html": PAGE}, [config] if isinstance(config, Path) else [])
    prepare_process()
    from nestling import lab
    from nestling.lab import page

    with progress_bar() as update:
        report = lab.sweep(config, out, workers, update, **changes)
    page.write_report(out / f"{page_name}.html", report)
    return report


def _print_report(report: "Report", path: Path, as_json: bool) -> None:
    from nestling.lab import page

    if as_json:
        outcomes = {name: page.outcome_json(one) for name, one in report.outcomes.items()}
        print_json(asdict(report) | {"outcomes": outcomes})
    else:
        print_tables(page.tables(report))
        say(f"The page is {path}")
