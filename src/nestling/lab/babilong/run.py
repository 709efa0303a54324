"""`train_babilong`: from books to a saved model that `nestling eval babilong` can score."""

import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nestling.data.corpus import Corpus, Text, hold_out
from nestling.errors import InputError
from nestling.lab.babilong.job import fit_babilong, new_babilong_model
from nestling.lab.babilong.settings import BabilongSettings
from nestling.lab.babilong.vocabulary import word_tokenizer
from nestling.ops import choose_device
from nestling.progress import Progress, silent
from nestling.training import processes
from nestling.training.config_file import merged, read_config_file
from nestling.training.folder import Paths, RunFolder, RunRecord, TextSource, listed
from nestling.training.loop import Diverged
from nestling.training.settings import check_options
from nestling.training.sizing import check_batch_fits, model_config, with_mixer_defaults

_MIN_CHARACTERS = 1000
_VALID_SHARE = 0.05
_VALID_TOKENS = 1 << 18


@dataclass(frozen=True)
class BabilongResult:
    """What a finished run reports. `state_bytes` is for one row."""

    steps: int
    tokens: int
    parameters: int
    state_bytes: int
    seconds: float
    valid_accuracy: float


def train_babilong(
    files: Paths = (),
    *,
    out: str | os.PathLike[str],
    resume: bool = False,
    config_file: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> BabilongResult:
    """Train a model on generated bAbI stories, with sentences of `files` between their facts, and save it in `out`.

    `options` are the fields of `BabilongSettings`. One that is missing or None comes from `config_file`, and then from
    the defaults, or from the saved run when resuming.
    """
    processes.require_one("training on BABILong")
    given = {name: value for name, value in options.items() if value is not None}
    options = merged(read_config_file(config_file) if config_file else {}, given)
    check_options(options, BabilongSettings)
    folder = RunFolder(Path(out))
    with folder.claimed(), folder.rerunnable():
        if folder.should_resume(resume):
            record = folder.read_record(BabilongSettings)
            record = replace(record, settings=record.resumed_settings(options), diverged=False)
        else:
            folder.check_unused()
            record = RunRecord(with_mixer_defaults(BabilongSettings.of(**options)), TextSource(), TextSource())
        if record.result:
            if listed(files):
                folder.survey(listed(files), default=[])[1].check_same(record.train)
            return BabilongResult(**record.result)
        record = _prepare(folder, record, listed(files) or record.train.paths, progress)
        result = _fit(folder, record, progress)
        folder.write_record(replace(record, result=asdict(result)))
        folder.remove_work()
        return result


def check_babilong_fits(settings: BabilongSettings) -> None:
    """Refuse invalid model settings, and a longest batch that this machine has too little memory for."""
    config = model_config(settings, settings.vocab_size)
    check_batch_fits(config, settings.rows(settings.length) * settings.length, choose_device(settings.device))


def write_corpus(folder: Path, text: Text, vocab_size: int, progress: Progress) -> None:
    """Hold out a part of `text` for validation, choose the vocabulary from the rest, and tokenise both."""
    train, valid = hold_out(text, _VALID_SHARE, _VALID_TOKENS)
    tokenizer = word_tokenizer(train, vocab_size)
    Corpus.write(folder, tokenizer, train, valid, _VALID_TOKENS, partial(progress, "tokenising"))


def check_filler(text: Text) -> None:
    """Refuse too little text to fill a story with."""
    if text.characters < _MIN_CHARACTERS:
        raise InputError(f"FILES must hold {_MIN_CHARACTERS} characters to put between facts, not {text.characters}")


def _prepare(
    folder: RunFolder, record: RunRecord[BabilongSettings], paths: list[str], progress: Progress
) -> RunRecord[BabilongSettings]:
    check_babilong_fits(record.settings)
    text, source = folder.survey(paths, default=[])
    check_filler(text)
    if record.train.files:
        source.check_same(record.train)
    record = replace(record, train=source)
    folder.write_record(record)
    folder.open_work()
    if not Corpus.exists(folder.work):
        write_corpus(folder.work, text, record.settings.vocab_size, progress)
    return record


def _fit(folder: RunFolder, record: RunRecord[BabilongSettings], progress: Progress) -> BabilongResult:
    corpus = Corpus.open(folder.work)
    model = new_babilong_model(record.settings, corpus.tokenizer)
    try:
        position = fit_babilong(model, corpus, record.settings, folder.checkpoint, folder.log, progress)
    except Diverged:
        folder.write_record(replace(record, diverged=True))
        raise
    model.config.backend = "auto"  # the machine that loads the model may lack this one's
    folder.publish(model, corpus.tokenizer)
    return BabilongResult(
        steps=position.step,
        tokens=position.tokens,
        parameters=model.num_parameters(),
        state_bytes=model.state_bytes(),
        seconds=position.seconds,
        valid_accuracy=position.scores["valid_accuracy"],
    )
