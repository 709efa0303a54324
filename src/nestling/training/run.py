"""`train`: from text to a saved language model, in one process or in many."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nestling.data import load_tokenizer
from nestling.data.corpus import Corpus
from nestling.errors import InputError
from nestling.models import NestlingForCausalLM
from nestling.progress import Progress, silent
from nestling.report import plot_lines
from nestling.training import processes
from nestling.training.config_file import merged, read_config_file
from nestling.training.continuing import copy_weights, inherited_options
from nestling.training.folder import Paths, RunFolder, RunRecord, TextSource, listed
from nestling.training.language import fit_language_model, new_model
from nestling.training.loop import Diverged
from nestling.training.metrics_log import read_log
from nestling.training.preparing import prepare
from nestling.training.processes import choose_device
from nestling.training.settings import Settings, check_options
from nestling.training.sizing import check_fits, model_config, with_mixer_defaults


@dataclass(frozen=True)
class TrainResult:
    """What a finished run reports. `tokens_per_second` leaves out validation and saving; `seconds` does not."""

    steps: int
    tokens: int
    parameters: int
    seconds: float
    tokens_per_second: float
    valid_loss: float
    valid_bits_per_byte: float
    backend: str


def train(
    files: Paths = (),
    *,
    out: str | os.PathLike[str],
    valid: Paths = (),
    resume: bool = False,
    config_file: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> TrainResult:
    """Train a tokenizer and a model on `files` (by default, Python's own source), and save both in `out`.

    `options` are the fields of `Settings`. One that is missing or None comes from `config_file`, and then from the
    preset, or from the saved run when resuming. `valid` names validation files, in place of a held-out share.
    Under `torchrun` or `accelerate launch`, every process makes this call.
    """
    options = _chosen_options(config_file, options)
    folder = RunFolder(Path(out))
    is_first = processes.rank() == 0
    progress = progress if is_first else silent
    processes.connect(choose_device(options.get("device", "auto")))
    with ExitStack() as stack:
        with processes.together():
            if is_first:
                stack.enter_context(folder.claimed())
                stack.enter_context(folder.rerunnable())
                record = _open_run(folder, resume, options, listed(files), listed(valid), progress)
        if not is_first:
            record = folder.read_record(Settings)
        result = TrainResult(**record.result) if record.result else _fit(folder, record, progress)
        with processes.together():
            if is_first:
                folder.write_record(replace(record, result=asdict(result)))
                folder.remove_work()
        return result


def _chosen_options(config_file: str | os.PathLike[str] | None, given: dict[str, Any]) -> dict[str, Any]:
    from_file = read_config_file(config_file) if config_file else {}
    from_file = {"start_from" if name == "from" else name: value for name, value in from_file.items()}
    check_options([*from_file, *given], Settings)
    options = merged(from_file, {name: value for name, value in given.items() if value is not None})
    options = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in options.items()}
    for name in ("start_from", "dataset"):  # A run may be resumed from another folder.
        if isinstance(options.get(name), str) and Path(options[name]).exists():
            options[name] = str(Path(options[name]).absolute())
    return options


def _open_run(
    folder: RunFolder, resume: bool, options: dict[str, Any], files: list[str], valid: list[str], progress: Progress
) -> RunRecord[Settings]:
    if folder.should_resume(resume):
        record = folder.read_record(Settings)
        record = replace(record, settings=record.resumed_settings(options), diverged=False)
        if record.result is None or files or valid:
            record = prepare(folder, record, files, valid, progress)
    else:
        folder.check_unused()
        if resume and not files and not options:
            raise InputError(f"--out {folder.path} holds no run to resume; start one without --resume")
        settings = Settings.from_preset(**inherited_options(options) if "start_from" in options else options)
        record = _start(folder, settings, files, valid, progress)
    if record.result is None:
        check_fits(record.settings, len(Corpus.open(folder.work).tokenizer))
        folder.open_work()
        folder.write_record(record)
    return record


def _start(
    folder: RunFolder, settings: Settings, files: list[str], valid: list[str], progress: Progress
) -> RunRecord[Settings]:
    vocab_size = len(load_tokenizer(settings.tokenizer)) if settings.tokenizer else settings.vocab_size
    check_fits(settings, vocab_size)
    if settings.start_from:
        copy_weights(settings.start_from, NestlingForCausalLM(model_config(settings, vocab_size)))
    try:
        return prepare(
            folder, RunRecord(with_mixer_defaults(settings), TextSource(), TextSource()), files, valid, progress
        )
    except InputError:  # leave the folder free for the corrected command
        folder.remove_work()
        folder.record.unlink(missing_ok=True)
        raise


def _fit(folder: RunFolder, record: RunRecord[Settings], progress: Progress) -> TrainResult:
    settings = record.settings
    corpus = Corpus.open(folder.work)
    is_first = processes.rank() == 0
    model = new_model(settings, corpus.tokenizer)
    if settings.start_from and not folder.checkpoint.exists():
        copy_weights(settings.start_from, model)
    try:
        position = fit_language_model(model, corpus, settings, folder.checkpoint, folder.log, progress)
    except (Diverged, KeyboardInterrupt) as stop:
        if is_first:
            folder.write_record(replace(record, diverged=isinstance(stop, Diverged)))
            _plot_losses(folder)
        raise
    backend = model.backend
    model = _gathered(model)
    if is_first:
        _plot_losses(folder)
        model.config.backend = "auto"  # the machine that loads the model may lack this one's
        folder.publish(model, corpus.tokenizer)
    return TrainResult(
        steps=position.step,
        tokens=position.tokens,
        parameters=model.num_parameters(),
        seconds=position.seconds,
        tokens_per_second=position.tokens / position.step_seconds,
        backend=backend,
        **position.scores,
    )


@torch.no_grad()
def _gathered(model: NestlingForCausalLM) -> NestlingForCausalLM:
    """Gather a sharded model into an ordinary one in process 0. Every process must call this."""
    if not any(map(processes.is_sharded, model.parameters())):
        return model
    plain = None if processes.rank() else NestlingForCausalLM(model.config)
    for name, parameter in model.named_parameters():
        weight = processes.whole(parameter)
        if plain:
            plain.get_parameter(name).copy_(weight)
    return plain or model


def _plot_losses(folder: RunFolder) -> None:
    records = read_log(folder.log) if folder.log.exists() else []
    lines = {
        label: [(record["tokens"], record[key]) for record in records if key in record]
        for label, key in (("training", "loss"), ("validation", "valid_loss"))
    }
    plot_lines(folder.plot, lines, x_label="tokens", y_label="loss (nats a token)")
