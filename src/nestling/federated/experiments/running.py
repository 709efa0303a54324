"""Running an experiment: writing the clients' files, training each arm, and scoring it. All of it resumes."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nestling.engine.controls import bare_backbone, without_writes
from nestling.errors import InputError, check_choice
from nestling.federated.experiments import datasets
from nestling.federated.experiments.arms import arm_grids
from nestling.federated.experiments.datasets import ExperimentData, ExperimentInputs, Sizes
from nestling.federated.experiments.results import ArmScores, ArmTrial, ExperimentResults
from nestling.federated.experiments.scoring import EvalItem, choose, stream_losses
from nestling.federated.experiments.tuning import ArmTuner, TrainedGraft, short_digest
from nestling.federated.local_training import is_above_backbone
from nestling.federated.plan import Plan
from nestling.federated.weights import assign, copy_of, load_tensors, open_graft
from nestling.files import atomic_write
from nestling.models import GraftForCausalLM, fingerprint, load_model_tokenizer
from nestling.ops import choose_device
from nestling.outputs import check_output_folder, json_with, write_result
from nestling.progress import Progress, silent
from nestling.records import read_record, write_record
from nestling.training.config_file import check_keys, check_types
from nestling.training.folder import Paths, RunFolder, listed

_ALSO_WITHOUT_WRITES = ("fednl", "mag")


class Experiment(NamedTuple):
    """How to build an experiment's data, its default sizes and the paper's, and its default arms and plan."""

    make: Callable[[ExperimentInputs], ExperimentData]
    sizes: Sizes
    paper: Sizes
    arms: list[str]
    plan: dict[str, Any]


_NEEDLE_PLAN = {"rounds": 2, "prompt_weight": 0.3, "lr": 1e-2, "lora_lr": 1e-3}
_PAPER_TESTS = dict.fromkeys(("1024", "2048", "4096", "8192", "16384"), 5)
EXPERIMENTS = {
    "needles": Experiment(
        datasets.needles,
        Sizes(rows=60, tests={"1024": 30, "4096": 10}, unseen=60),
        Sizes(rows=750, length=1024, tests=_PAPER_TESTS, unseen=60),
        ["start", "fednl", "fedavg", "central", "alone"],
        _NEEDLE_PLAN,
    ),
    "mmlu": Experiment(
        datasets.mmlu,
        Sizes(rows=100, tests={"test": 100}),
        Sizes(rows=2000, tests={"test": 200}),
        ["start", "fednl", "fedavg"],
        {"rounds": 1},
    ),
    "streaming": Experiment(
        datasets.streaming,
        Sizes(rows=60, tests={"16384": 2}),
        Sizes(rows=750, length=1024, tests={"16384": 14}),
        ["start", "fednl", "fedavg"],
        _NEEDLE_PLAN,
    ),
    "ablations": Experiment(
        datasets.books,
        Sizes(rows=20, tests={"2048": 4}),
        Sizes(rows=750, length=1024, tests={"16384": 14}, clients=7),
        ["mag", "mag_frozen_lora", "mag_alone", "mag_hebbian"],
        {"rounds": 2},
    ),
}


def run_experiment(
    name: str,
    model: str | os.PathLike[str],
    train: Paths,
    test: Paths = (),
    *,
    out: str | os.PathLike[str],
    arms: Sequence[str] | None = None,
    paper: bool = False,
    sizes: Mapping[str, Any] | None = None,
    graft: Mapping[str, Any] | None = None,
    device: str = "auto",
    progress: Progress = silent,
    tune: Mapping[str, Any] | None = None,
    precision: str = "float32",
    **settings: Any,
) -> ExperimentResults:
    """Compare `arms` that all start from `model`. `sizes` change those of `Sizes`, and `settings` the `Plan`.

    `tune` lists values to try, such as `{"all": {"lr": [0.003, 0.01]}}`. Only an arm's best trial is tested.
    """
    check_choice("experiment", name, EXPERIMENTS)
    experiment = EXPERIMENTS[name]
    path = Path(out)
    graft = dict(graft or {})
    result_kind = json_with("experiment", "marks")
    check_output_folder(path, {f"{name}.json": result_kind}, [*listed(train), *listed(test)])
    plan = experiment.plan | {key: value for key, value in settings.items() if value is not None}
    grids = arm_grids(list(arms or experiment.arms), tune or {}, plan)
    chosen = _sizes(experiment.paper if paper else experiment.sizes, sizes or {})
    seed = Plan.of(**plan).seed
    start = open_graft(model, precision)
    window = start.config.changed(**graft).window or 0
    train_files = [Path(file) for file in listed(train)]
    test_files = [Path(file) for file in listed(test)]
    data = experiment.make(ExperimentInputs(load_model_tokenizer(start), train_files, test_files, chosen, window, seed))
    with RunFolder(path).claimed():
        work = path / "runs" / short_digest([fingerprint(start), data.rows, chosen.valid, graft, plan, precision])
        clients = _write_rows(work / "data", data, ".jsonl", slice(chosen.valid, None))
        valid = _write_rows(work / "data", data, ".valid.jsonl", slice(chosen.valid))
        tuner = ArmTuner(model, clients, valid, work, graft, plan, device, precision)
        trials = list[ArmTrial]()
        trained = list[TrainedGraft]()
        for arm, grid in grids.items():
            arm_trials, best = tuner.tune(arm, grid, partial(progress, f"training {arm}"))
            trials += arm_trials
            trained += best
        marks = _evaluate(trained, data.items, work / f"marks-{short_digest(data.items)}", device, precision, progress)
        tests = [(item.site, item.group) for item in data.items]
        results = ExperimentResults(name, asdict(chosen), plan, tests, marks, trials)
        write_result(path / f"{name}.json", result_kind, asdict(results))
        return results


def _sizes(defaults: Sizes, changes: Mapping[str, Any]) -> Sizes:
    check_keys(changes, list(asdict(defaults)), "an experiment")
    sizes = replace(defaults, **changes)
    check_types(sizes)
    counts = [sizes.rows, sizes.valid, sizes.length, sizes.clients, sizes.unseen + 1]
    counts += [len(sizes.tests), *sizes.tests.values()]
    lengths = [] if "test" in defaults.tests else [int(key) if key.isdecimal() else 0 for key in sizes.tests]
    if not all(type(count) is int and 1 <= count <= 32_000 for count in counts + lengths):
        raise InputError("an experiment's counts and lengths must be whole numbers from 1 to 32,000")
    return sizes


def _write_rows(folder: Path, data: ExperimentData, suffix: str, part: slice) -> dict[str, list[str]]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {site: folder / f"{site}{suffix}" for site in data.rows}
    for site, rows in data.rows.items():
        with atomic_write(files[site]) as temporary:
            temporary.write_text("".join(json.dumps(row) + "\n" for row in rows[part]))
    return {site: [str(file)] for site, file in files.items()}


def _evaluate(
    trained: list[TrainedGraft], items: list[EvalItem], folder: Path, device: str, precision: str, progress: Progress
) -> list[ArmScores]:
    """Grafts whose memory sits above the same backbone are scored together, on one pass of it."""
    folder.mkdir(exist_ok=True)
    marks = []
    together = dict[TrainedGraft, GraftForCausalLM]()
    for one in trained:
        if one.local_weights and not items[0].options:  # The paper compares these on questions only.
            continue
        model = open_graft(one.folder, precision).to(choose_device(device))
        if one.local_weights:
            assign(model, copy_of(model) | load_tensors(one.local_weights))
        models = {one: model}
        if one.arm in _ALSO_WITHOUT_WRITES:
            models[one._replace(arm=f"{one.arm}, writes off")] = without_writes(model)
        if items[0].options and is_above_backbone(model):
            if together:  # Only one backbone is kept.
                first = next(iter(together.values()))
                models = {key: GraftForCausalLM(x.config, first.backbone, x.memory) for key, x in models.items()}
            together |= models
        else:
            for key, variant in models.items():
                marks += _evaluate_group({key: variant}, None, items, folder, progress)
    if together:
        first = next(iter(together.values()))
        marks += _evaluate_group(together, bare_backbone(first, first.config.window), items, folder, progress)
    order = [one.arm for one in trained]
    return sorted(marks, key=lambda mark: order.index(mark.arm) if mark.arm in order else len(order))


def _evaluate_group(
    models: Mapping[TrainedGraft, GraftForCausalLM],
    reader: GraftForCausalLM | None,
    items: list[EvalItem],
    folder: Path,
    progress: Progress,
) -> list[ArmScores]:
    """Score models on the tests that `folder` has no result for.

    A site's own graft takes only that site's tests, unless the site trained alone: then it takes all of them.
    """
    names = {key: short_digest([key.arm, key.folder.relative_to(folder.parent).parts]) for key in models}
    files = {key: folder / f"{name}.json" for key, name in names.items()}
    done: dict[TrainedGraft, list[Any]] = {
        key: read_record(file)["marks"] if file.exists() else [] for key, file in files.items()
    }
    arms = ", ".join(dict.fromkeys(key.arm for key in models))
    for number, item in enumerate(items):
        pending = [key for key in models if len(done[key]) == number]
        tested = [key for key in pending if key.owner in (None, item.site) or key.arm == "alone"]
        values = _score_item([models[key] for key in tested], reader, item)
        by_model = dict(zip(tested, values, strict=True))
        for key in pending:
            done[key].append(by_model.get(key))
            write_record(files[key], {"marks": done[key]})
        progress(f"scoring {arms}", (number + 1) / len(items))
    return [ArmScores(key.arm, key.owner, done[key], model.config.window) for key, model in models.items()]


def _score_item(models: list[GraftForCausalLM], reader: GraftForCausalLM | None, item: EvalItem) -> list[Any]:
    """Return each model's losses on a stream, or whether it chose correctly. `reader` is their shared backbone."""
    if not models:
        return []
    if not item.options:
        return [stream_losses(model, item) for model in models]
    chosen = choose(reader, models, item) if reader else choose(models[0], [], item)
    return [option == item.right for option in chosen]
