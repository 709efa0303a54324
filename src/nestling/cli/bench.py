"""`nestling bench`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from nestling.cli.options import Device
from nestling.cli.output import JsonFlag, print_json, progress_bar, say, warn
from nestling.errors import InputError


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help="What to measure; by default scan and layers, or the GPU's.")
    ] = None,
    lengths: Annotated[str | None, typer.Option(help="Lengths in place of each suite's own, as in 512,8192.")] = None,
    threads: Annotated[str | None, typer.Option(help="Numbers of threads, as in 1,2. By default torch's.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Samples for each figure.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write SUITE.json and SUITE.png here, over older ones.")] = None,
    device: Device = "auto",
    json: JsonFlag = False,
) -> None:
    """Measure speed and peak memory beside baselines and peers.

    \b
    scan           the gated delta rule against transformers', with its error
    layers         every layer against attention
    titans         against titans-pytorch
    hope           against nested-learning
    kernels        the deep kernels against the rate of matrix products
    train          whole training steps against a Transformer
    levels         what the continuum levels add to a training step
    prefill        reading a prompt
    decode         one token at a time
    position       decoding at position 2,048 and at 100,000
    rows           a bare layer decoding 256 rows with their own resets
    optimizer      M3's step against Muon's
    lab            the recall lab's scan and step against a token loop
    threads        one thread against two, and whether every bit agrees
    memory         every layer's peak memory
    titans-memory  peak memory against titans-pytorch
    gpu-titans     the cuda back end against titans-pytorch
    gpu-hope       against the compiled torch back end
    gpu-train      a 340M Hope against a Transformer
    all            all of these
    """
    settings = _numbers("--lengths", lengths, 2**24), _numbers("--threads", threads, 1024), repeats

    import torch

    from nestling import bench as benchmarks
    from nestling import ops

    if (place := ops.choose_device(device)).type not in ("cpu", "cuda"):
        raise InputError(f"there are benchmarks for cpu and cuda, but none for --device {device}")
    if place.index is not None and place.type == "cuda":
        torch.cuda.set_device(place)
    chosen, machine, reports = benchmarks.choose(suites or (), place.type == "cuda"), benchmarks.machine(), {}
    if out is not None:
        _prepare_folder(out)
    if not json:
        say(f"{machine['cpu']}, {machine['cores']} cores, kernels: {machine['instruction_set'] or 'not built'}")
    for suite in chosen:
        with progress_bar() as update:
            reports[suite.name] = report = benchmarks.run(suite, *settings, progress=partial(update, suite.name))
        if out is not None:
            benchmarks.save(report, machine, out)
        if json:
            for name, reason in report["skipped"].items():
                warn(f"Skipped {name}: {reason}")
        else:
            say("\n" + benchmarks.table(report))
    if json:
        print_json({"machine": machine, "suites": reports})


def _numbers(flag: str, text: str | None, limit: int) -> list[int]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    # A leading zero is refused, since it most likely comes from "100,000".
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", part) and int(part) <= limit for part in parts):
        raise InputError(f"{flag} takes whole numbers from 1 to {limit} with commas between them, not {text!r}")
    return [int(part) for part in parts]


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {folder} cannot be made a folder: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"--out {folder} is not writable")
