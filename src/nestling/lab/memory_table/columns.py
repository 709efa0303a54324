"""The kinds of column: what each trains for a row, and how it scores the result."""

import math
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar

import torch

from nestling import memory
from nestling.data.corpus import Corpus
from nestling.errors import InputError, check_choice, check_count
from nestling.lab.arms import MEMORY_PREFIX
from nestling.lab.babilong.examples import Examples, Filler
from nestling.lab.babilong.job import final_accuracy, fit_babilong, new_babilong_model
from nestling.lab.babilong.run import check_babilong_fits
from nestling.lab.babilong.settings import LONGEST, BabilongSettings
from nestling.lab.babilong.stories import TASKS as BABI_TASKS
from nestling.lab.fitting import fit
from nestling.lab.memory_table.inputs import TableInputs
from nestling.lab.memory_table.rows import Row
from nestling.lab.probes import TASKS as PROBE_TASKS
from nestling.lab.trial import Trial
from nestling.models import NestlingForCausalLM
from nestling.ops import choose_device
from nestling.progress import Progress
from nestling.training.config_file import merged
from nestling.training.language import LanguageJob, fit_language_model, new_model
from nestling.training.loop import Diverged
from nestling.training.settings import Settings, check_options
from nestling.training.sizing import check_fits, count_parameters, model_config
from nestling.training.sweeps import Result

_OF_THE_TABLE = {
    "arm",
    "mixer",
    "mixer_size",
    "heads",
    "options",
    "seed",
    "minutes",
    "dataset",
    "start_from",
    "tokenizer",
}
_PROBE_MODEL = {"width": 32, "layers": 1, "add_conv": True, "plain_model": True}
_MIDDLE_RATE = 3e-3
_RATE_RATIO = 3
_TIMED_PASSES = 4
_MOST_PARAMETERS = 10**10


@dataclass(frozen=True)
class Column(ABC):
    """`settings` are the same for every row, and the search for a learning rate starts from `rates`.

    A run's result has a `valid` score, of which higher is better, and the `score` that is shown. A score is written in
    the format `form`, and can be at most `highest`.
    """

    name: str
    settings: dict[str, Any]
    rates: list[float]
    form: ClassVar[str] = ".2f"
    highest: ClassVar[float] = 1.0
    is_timing: ClassVar[bool] = False

    def __post_init__(self) -> None:
        taken = _OF_THE_TABLE & self.settings.keys()
        if taken:
            raise InputError(f"the column {self.name} cannot have {min(taken)}, which the table sets for each run")

    def floor(self, row: Row, inputs: TableInputs) -> float | None:
        """The score of the best trivial strategy, where the column has one."""
        return None

    @abstractmethod
    def check(self, row: Row) -> None:
        """Refuse settings that cannot be run."""

    @abstractmethod
    def terms(self, row: Row, rate: float, seed: int, inputs: TableInputs) -> dict[str, Any]:
        """Everything that decides a run's result, as JSON. The data that it names is prepared here."""

    @staticmethod
    @abstractmethod
    def work(terms: dict[str, Any], inputs: TableInputs, folder: Path, progress: Progress) -> Result:
        """Do one run."""


class ProbeColumn(Column):
    """Accuracy on one of the lab's synthetic tasks."""

    def check(self, row: Row) -> None:
        self._trial(row)

    def floor(self, row: Row, inputs: TableInputs) -> float:
        return max(self._trial(row).create_task().floors().values())

    def _trial(self, row: Row) -> Trial:
        arm = {"arm": MEMORY_PREFIX + row.mixer, "mixer_size": row.width, "options": row.all_options(), "causal": True}
        return Trial.of(**_PROBE_MODEL | self.settings | arm)

    def terms(self, row: Row, rate: float, seed: int, inputs: TableInputs) -> dict[str, Any]:
        return replace(self._trial(row), lr=rate, seed=seed).terms()

    @staticmethod
    def work(terms: dict[str, Any], inputs: TableInputs, folder: Path, progress: Progress) -> Result:
        result = fit(terms, folder, progress)
        return result | {"valid": result["scores"]["valid"], "score": result["scores"]["accuracy"]}


class BabilongColumn(Column):
    """Accuracy on bAbI's test stories in the test text, at `test_length` tokens."""

    def check(self, row: Row) -> None:
        check_babilong_fits(self._training(row))
        check_count("test_length", self._test_length(row), LONGEST)

    def floor(self, row: Row, inputs: TableInputs) -> float:
        answers = Counter(story.answer for story in inputs.questions(self._training(row).task))
        return max(answers.values()) / answers.total()

    def _test_length(self, row: Row) -> int:
        return self.settings.get("test_length", self._training(row).length)

    def _training(self, row: Row) -> BabilongSettings:
        options = {name: value for name, value in self.settings.items() if name != "test_length"}
        check_options(options, BabilongSettings)
        return BabilongSettings.of(**merged(options, {"mixer": row.mixer, "config": row.model_shape()}))

    def terms(self, row: Row, rate: float, seed: int, inputs: TableInputs) -> dict[str, Any]:
        settings = replace(self._training(row), lr=rate, seed=seed)
        test_length = self._test_length(row)
        needed = inputs.longest_story(settings.task)
        if test_length < needed:
            raise InputError(f"test_length must be at least {needed}, to hold the longest test story")
        return {
            "train": asdict(settings),
            "code": memory.source_digest(row.mixer),
            "corpus": inputs.prepare_words(settings.vocab_size),
            "questions": inputs.questions_digest(settings.task),
            "test_length": test_length,
        }

    @staticmethod
    def work(terms: dict[str, Any], inputs: TableInputs, folder: Path, progress: Progress) -> Result:
        settings = BabilongSettings(**terms["train"])
        corpus = inputs.corpus(terms["corpus"])
        model = new_babilong_model(settings, corpus.tokenizer)
        folder.mkdir(exist_ok=True)
        try:
            position = fit_babilong(model, corpus, settings, folder / "state", folder / "log.jsonl", progress)
        except Diverged:
            result = {"valid": -1.0, "score": 0.0, "diverged": True}
        else:
            examples = Examples(corpus.tokenizer, Filler(inputs.test_tokens(terms["corpus"]).ids, corpus.tokenizer))
            score = final_accuracy(model, examples, inputs.questions(settings.task), terms["test_length"])
            result = {"valid": position.scores["valid_accuracy"], "score": score} | position.scores
        shutil.rmtree(folder)
        return result


class PerplexityColumn(Column):
    """Perplexity on the test text. The MLPs' width makes up each row's `parameters`, and there are no levels."""

    form = ".1f"
    highest = math.inf

    def check(self, row: Row) -> None:
        settings = self._training(row)
        check_fits(settings, settings.vocab_size)

    def _training(self, row: Row) -> Settings:
        options = {name: value for name, value in self.settings.items() if name not in ("task", "parameters")}
        check_options(options, Settings)
        own = {"mixer": row.mixer, "config": row.model_shape()}
        settings = Settings.from_preset(**merged({"levels": ()} | options, own))
        if "parameters" not in self.settings:
            return settings
        check_count("parameters", self.settings["parameters"], _MOST_PARAMETERS)
        config = model_config(settings, settings.vocab_size)
        missing = self.settings["parameters"] - count_parameters(config)
        per_unit = 3 * config.hidden_size * config.num_hidden_layers  # SwiGLU has three matrices.
        width = config.intermediate_size + round(missing / per_unit)
        if width < 1:
            raise InputError(f"it has more than {self.settings['parameters']:,} parameters even without MLPs")
        return replace(settings, config=settings.config | {"intermediate_size": width})

    def terms(self, row: Row, rate: float, seed: int, inputs: TableInputs) -> dict[str, Any]:
        settings = replace(self._training(row), lr=rate, seed=seed)
        corpus = inputs.prepare_subwords(settings)
        return {"train": asdict(settings), "code": memory.source_digest(row.mixer), "corpus": corpus}

    @staticmethod
    def work(terms: dict[str, Any], inputs: TableInputs, folder: Path, progress: Progress) -> Result:
        settings = Settings(**terms["train"])
        corpus = inputs.corpus(terms["corpus"])
        model = new_model(settings, corpus.tokenizer)
        folder.mkdir(exist_ok=True)
        try:
            position = fit_language_model(model, corpus, settings, folder / "state", folder / "log.jsonl", progress)
        except Diverged:  # It counts as a blind guess.
            result = {"valid": -math.log(len(corpus.tokenizer)), "score": len(corpus.tokenizer), "diverged": True}
        else:
            loss = _loss(model, replace(corpus, valid=inputs.test_tokens(terms["corpus"])), settings)
            result = {"valid": -position.scores["valid_loss"], "score": math.exp(loss)}
        shutil.rmtree(folder)
        return result


class SpeedColumn(PerplexityColumn):
    """Tokens a second, while the language model of a `PerplexityColumn` scores batches. Each seed is one timing."""

    form = ",.0f"
    is_timing = True

    def terms(self, row: Row, rate: float, seed: int, inputs: TableInputs) -> dict[str, Any]:
        return {"train": asdict(replace(self._training(row), seed=seed)), "code": memory.source_digest(row.mixer)}

    @staticmethod
    @torch.no_grad()
    def work(terms: dict[str, Any], inputs: TableInputs, folder: Path, progress: Progress) -> Result:
        settings = Settings(**terms["train"])
        model = NestlingForCausalLM(model_config(settings, settings.vocab_size)).to(choose_device(settings.device))
        ids = torch.randint(settings.vocab_size, (settings.batch_size, settings.length), device=model.device)
        seconds = []
        for _ in range(_TIMED_PASSES):
            started = perf_counter()
            model.score(ids, ids).sum().item()  # Taking the number waits for a GPU.
            seconds.append(perf_counter() - started)
        return {"score": ids.numel() / min(seconds)}


KINDS = {kind.__name__: kind for kind in (ProbeColumn, BabilongColumn, PerplexityColumn, SpeedColumn)}


def create_column(name: str, settings: dict[str, Any]) -> Column:
    """The column that its `task` calls for."""
    settings = dict(settings)
    rates = _first_rates(name, settings.pop("lr", _MIDDLE_RATE))
    task = str(settings.get("task"))
    if task == "speed":
        return SpeedColumn(name, settings, rates[:1])
    if task == "perplexity":
        return PerplexityColumn(name, settings, rates)
    if task in BABI_TASKS:
        return BabilongColumn(name, settings, rates)
    check_choice(f"the task of the column {name}", task, [*PROBE_TASKS, *BABI_TASKS, "perplexity", "speed"])
    return ProbeColumn(name, settings, rates)


def _first_rates(name: str, lr: Any) -> list[float]:
    """A list is the grid itself, and a number is the middle of a grid of three."""
    rates = lr if isinstance(lr, list) else [lr]
    if not rates or not all(type(rate) in (int, float) and 0 < rate < math.inf for rate in rates):
        raise InputError(f"lr in the column {name} must be a number above 0, or a list of them, not {lr!r}")
    if isinstance(lr, list):
        return sorted(set(rates))
    return [float(f"{rate:.4g}") for rate in (lr / _RATE_RATIO, lr, lr * _RATE_RATIO)]


@torch.no_grad()
def _loss(model: NestlingForCausalLM, corpus: Corpus, settings: Settings) -> float:
    return LanguageJob(model, corpus, settings).validate(model)["valid_loss"]
