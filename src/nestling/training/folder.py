"""The output folder of a run, and its record of what the run was asked to do."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nestling.data import find_files
from nestling.data.corpus import Text, survey
from nestling.errors import InputError
from nestling.files import WriteError, atomic_write, naming_write_errors, remove_leftovers
from nestling.memory.first_defaults import FIRST_DEFAULTS
from nestling.outputs import default_mode
from nestling.records import read_record, write_record
from nestling.training.config_file import merged
from nestling.training.metrics_log import TRACKER_FOLDER
from nestling.training.settings import LoopSettings, ModelSettings, flag

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_Settings = TypeVar("_Settings", bound=LoopSettings)

_MODEL_FILES = (
    "config.json",
    "model.safetensors",
    "graft.safetensors",
    "modeling_nestling.py",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
_FREE_ON_RESUME = ("save_every", "valid_every", "device", "backend", "sharding", "tracker", "checkpointing")


@dataclass(frozen=True)
class TextSource:
    """The paths that the user named, the files found there, and a digest of each file's text."""

    paths: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)

    def check_same(self, earlier: "TextSource") -> None:
        """Refuse text that differs from `earlier`. Files may have moved."""
        now = zip(self.files, self.digests, strict=True)
        before = zip(earlier.files, earlier.digests, strict=True)
        for (file, digest), (old_file, old_digest) in zip_longest(now, before, fillvalue=("", "")):
            if digest != old_digest:
                raise InputError(f"cannot resume: {self._describe_difference(earlier, file, old_file)}")

    def _describe_difference(self, earlier: "TextSource", file: str, old_file: str) -> str:
        if file and file not in earlier.files:
            return f"the run did not start with {file}"
        if old_file and old_file not in self.files:
            return f"the run started with {old_file}, which is now left out"
        change = "has changed" if file == old_file else "is in another place in the order of files"
        return f"{file or old_file} {change} since the run started"


@dataclass(frozen=True)
class RunRecord(Generic[_Settings]):
    """The contents of run.json. `result` is set once the model has been saved."""

    settings: _Settings
    train: TextSource
    valid: TextSource
    diverged: bool = False
    result: dict[str, Any] | None = None

    def resumed_settings(self, options: dict[str, Any]) -> _Settings:
        """Return the settings to resume with. Refuse any of `options` that would change the result."""
        free = {*_FREE_ON_RESUME, "lr"} if self.diverged else set(_FREE_ON_RESUME)
        for name, value in options.items():
            before = getattr(self.settings, name)
            if name == "config":
                for key in value:
                    _check_unchanged(f"--set {key}", before.get(key), merged(before, value)[key])
            elif name not in free:
                _check_unchanged(flag(name), before, value)
        return replace(self.settings, **{name: options[name] for name in free & set(options)})


def _check_unchanged(name: str, before: Any, now: Any) -> None:
    if json.loads(json.dumps(before)) != json.loads(json.dumps(now)):  # to JSON, a tuple is a list
        raise InputError(
            f"cannot resume with {name} {now}: the run started with {'none' if before is None else before}"
        )


class RunFolder:
    """The output folder of a run. Files that only training needs are in `work`, which is deleted at the end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "checkpoint"
        self.record = path / "run.json"
        self.log = path / "log.jsonl"
        self.plot = path / "loss.png"
        self.checkpoint = self.work / "state.safetensors"
        self._disk_full_mark = self.work / "disk-was-full"
        self.own_paths = [*(path / name for name in _MODEL_FILES), self.work, self.record, self.log, self.plot]
        self.own_paths.append(path / TRACKER_FOLDER)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder and lock it against other runs. If nothing is written, a new folder is removed again."""
        made = [folder for folder in (self.path, *self.path.parents) if not os.path.lexists(folder)]
        lock = FileLock(self.path / ".training.lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"another process is training in --out {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot make --out {self.path} a model's folder: {error.strerror}") from None
        try:
            with naming_write_errors(self.path):
                yield
        finally:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()

    @contextmanager
    def rerunnable(self) -> Iterator[None]:
        """Make sure that the same command can be run again if this block fails because the disk is full."""
        was_unused = not any(map(os.path.lexists, self.own_paths))
        try:
            with naming_write_errors(self.path):
                yield
        except BaseException as error:
            if was_unused and not self.record.exists():  # There is nothing to resume.
                self._remove_own_paths()
            elif isinstance(error, WriteError):
                with suppress(OSError):  # An empty file nearly always fits, and --resume works without it.
                    self.work.mkdir(exist_ok=True)
                    self._disk_full_mark.touch()
            raise

    def should_resume(self, resume: bool) -> bool:
        """Whether to continue the run that is here: when asked to, or when only a full disk stopped it."""
        return self.record.exists() and (resume or self._disk_full_mark.exists())

    def check_unused(self) -> None:
        """Refuse a folder in which a new run would overwrite something."""
        if (self.path / "config.json").exists():
            raise InputError(f"--out {self.path} already holds a model; choose another folder")
        if self.record.exists():
            raise InputError(
                f"--out {self.path} already holds an unfinished run; add --resume, or choose another folder"
            )
        taken = [path for path in self.own_paths if os.path.lexists(path)]
        if taken:
            raise InputError(f"--out {self.path} already holds {taken[0].name}; choose another folder")

    def read_record(self, kind: type[_Settings]) -> RunRecord[_Settings]:
        """Parse run.json."""
        saved = read_record(self.record)
        try:
            saved |= {name: TextSource(**saved[name]) for name in ("train", "valid")}
            if issubclass(kind, ModelSettings):  # 0.1 did not record the mixers' defaults.
                saved["settings"]["config"].setdefault("mixer_defaults", FIRST_DEFAULTS)
            saved["settings"] = kind(**saved["settings"])
            return RunRecord(**saved)
        except (KeyError, TypeError):
            raise InputError(f"{self.record} is the record of another kind of run") from None

    def write_record(self, record: RunRecord[Any]) -> None:
        """Replace run.json."""
        write_record(self.record, asdict(record))

    def survey(self, paths: list[str], default: list[Path]) -> tuple[Text, TextSource]:
        """Find the text at `paths`, or else in the `default` files. This folder's own outputs are left out."""
        files = find_files(paths, ignore=self.own_paths) if paths else default
        text, digests = survey(files)
        return text, TextSource([_absolute(path) for path in paths], [_absolute(file) for file in files], digests)

    def open_work(self) -> None:
        """Make `work`, and clear it of the half-written files that a kill leaves."""
        self.work.mkdir(exist_ok=True)
        self._disk_full_mark.unlink(missing_ok=True)
        for leftover in self.work.glob(".*.tmp"):
            shutil.rmtree(leftover)
        for path in self.own_paths:
            remove_leftovers(path)

    def remove_work(self) -> None:
        """Delete the tokens and the checkpoint."""
        if self.work.exists():
            shutil.rmtree(self.work)

    def publish(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Save the model. config.json arrives last, so a folder that has it has the rest."""
        staging = self.work / "model"
        shutil.rmtree(staging, ignore_errors=True)
        with naming_write_errors(staging):
            model.save_pretrained(staging)
        with naming_write_errors(staging / "tokenizer.json"):
            tokenizer.save_pretrained(staging)
        mode = default_mode(staging)
        for weights in staging.rglob("*.safetensors"):  # That library makes its files private.
            weights.chmod(mode)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == "config.json"):
            if file.is_dir():  # some tokenizers keep chat templates in one
                shutil.copytree(file, self.path / file.name, dirs_exist_ok=True)
            else:
                with atomic_write(self.path / file.name) as temporary:
                    file.replace(temporary)

    def _remove_own_paths(self) -> None:
        for path in self.own_paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def listed(paths: Paths) -> list[str]:
    """One path or several, as strings."""
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _absolute(path: str | Path) -> str:
    return str(Path(path).absolute())
