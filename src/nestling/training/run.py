"""`train`: from text files to a saved language model."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nestling.data import builtin_files, load_tokenizer, start_token_id
from nestling.data.corpus import Corpus, Text, fit_tokenizer, hold_out
from nestling.errors import InputError
from nestling.models import NestlingForCausalLM
from nestling.report import plot_lines
from nestling.training.folder import Paths, Record, RunFolder, Source, listed
from nestling.training.hardware import choose_device
from nestling.training.language import LanguageJob
from nestling.training.loop import Diverged, Loop, Progress
from nestling.training.settings import Settings, check_options
from nestling.training.sizing import check_fits, model_config

_MIN_CHARACTERS = 1000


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
    progress: Progress = lambda description, share: None,
    **options: Any,
) -> TrainResult:
    """Train a tokenizer and a model on `files` (by default, Python's own source), and save both in `out`.

    `options` are the fields of `Settings`. One that is missing or None comes from the preset, or from the saved run
    when resuming. `valid` names validation files, in place of a held-out share.
    """
    check_options(options, Settings)
    options = {name: _plain(value) for name, value in options.items() if value is not None}
    folder = RunFolder(Path(out))
    with folder.claimed():
        if resume and folder.record.exists():
            record = folder.read_record(Settings)
            record = replace(record, settings=record.resumed_settings(options), diverged=False)
            if record.result is None or files or valid:
                record = _prepare(folder, record, listed(files), listed(valid), progress)
        else:
            folder.check_unused()
            if resume and not files and not options:
                raise InputError(f"--out {out} holds no run to resume; start one without --resume")
            record = _start(folder, Settings.from_preset(**options), listed(files), listed(valid), progress)
        result = TrainResult(**record.result) if record.result else _fit(folder, record, progress)
        folder.write_record(replace(record, result=asdict(result)))
        folder.remove_work()
        return result


def _start(
    folder: RunFolder, settings: Settings, files: list[str], valid: list[str], progress: Progress
) -> Record[Settings]:
    check_fits(settings, len(load_tokenizer(settings.tokenizer)) if settings.tokenizer else settings.vocab_size)
    try:
        return _prepare(folder, Record(settings, Source(), Source()), files, valid, progress)
    except InputError:  # leave the folder free for the corrected command
        folder.remove_work()
        folder.record.unlink(missing_ok=True)
        raise


def _prepare(
    folder: RunFolder, record: Record[Settings], files: list[str], valid: list[str], progress: Progress
) -> Record[Settings]:
    """Check the text against the record, if that has any; save the record; and tokenise, unless that is done."""
    settings = record.settings
    progress("checking the text", 0.0)
    train_text, train_source = folder.survey(files or record.train.paths, default=builtin_files())
    valid_text, valid_source = folder.survey(valid or record.valid.paths, default=[])
    if record.train.files:
        train_source.check_same(record.train)
        valid_source.check_same(record.valid)
    record = replace(record, train=train_source, valid=valid_source)
    if record.result is None and not Corpus.exists(folder.work):
        _check_enough(train_source, train_text.characters, _MIN_CHARACTERS, "characters")
        if not valid_source.files:
            train_text, valid_text = hold_out(train_text, settings.valid_share, settings.valid_tokens)
        _tokenise(folder, record, train_text, valid_text, progress)
    return record


def _tokenise(
    folder: RunFolder, record: Record[Settings], train_text: Text, valid_text: Text, progress: Progress
) -> None:
    settings = record.settings
    folder.write_record(record)
    folder.open_work()
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    else:
        progress("training the tokenizer", 0.0)
        tokenizer = fit_tokenizer(train_text, settings.vocab_size)
    Corpus.write(
        folder.work, tokenizer, train_text, valid_text, settings.valid_tokens, lambda done: progress("tokenising", done)
    )
    _check_enough(record.train, len(Corpus.open(folder.work).train.ids), settings.length, "tokens (one --length)")


def _fit(folder: RunFolder, record: Record[Settings], progress: Progress) -> TrainResult:
    settings, corpus = record.settings, Corpus.open(folder.work)
    check_fits(settings, len(corpus.tokenizer))
    folder.open_work()
    torch.manual_seed(settings.seed)
    model = NestlingForCausalLM(model_config(settings, len(corpus.tokenizer), start_token_id(corpus.tokenizer)))
    model.to(choose_device(settings.device))
    loop = Loop(model, LanguageJob(model, corpus, settings), settings, folder.checkpoint, folder.log)
    folder.write_record(record)
    try:
        position = loop.run(progress)
    except Diverged:
        folder.write_record(replace(record, diverged=True))
        _plot_losses(folder)
        raise
    except KeyboardInterrupt:
        _plot_losses(folder)
        raise
    _plot_losses(folder)
    backend = model.backend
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


def _check_enough(source: Source, count: int, needed: int, unit: str) -> None:
    if count < needed:
        names = ", ".join(source.paths[:3]) + (", ..." if source.paths[3:] else "")
        raise InputError(
            f"too little text in {names or 'the built-in files'}: training needs {needed} {unit}, not {count}"
        )


def _plot_losses(folder: RunFolder) -> None:
    records = [json.loads(line) for line in folder.log.read_bytes().splitlines()]
    lines = {
        label: [(record["tokens"], record[key]) for record in records if key in record]
        for label, key in (("training", "loss"), ("validation", "valid_loss"))
    }
    plot_lines(folder.plot, lines, x_label="tokens", y_label="loss (nats a token)")


def _plain(value: Any) -> Any:
    """Settings are saved as JSON, which has no paths."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value
