"""Tuning an experiment's arms, the verdicts on the paper's claims, and the recipes."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest

from nestling.errors import InputError
from nestling.federated import Plan, page
from nestling.federated.experiments import datasets, running
from nestling.federated.experiments.arms import arm_grids, edges, trial_plan
from nestling.federated.experiments.needles import ALL_TEMPLATES, with_letters
from nestling.federated.experiments.results import ArmScores, ExperimentResults, tables
from nestling.federated.local_training import LocalTrainer
from nestling.federated.plan import starting_plan
from nestling.federated.weights import WeightLayout, copy_of
from nestling.training.config_file import read_config_file

RECIPES = Path(__file__).parents[2] / "recipes/federated"


@pytest.fixture
def words(base, monkeypatch):
    """`words(name, ...)` is the command of a very small experiment, with two sites."""
    monkeypatch.setattr(datasets, "TEMPLATES", dict(list(datasets.TEMPLATES.items())[:2]))
    monkeypatch.setattr(page, "svg_lines", lambda *_, **__: "")

    def command(name, *more, out="out"):
        sizes = ["rows=1", "valid=1", "length=32", "clients=2", "unseen=2", "tests.64=2"]
        flags = [word for size in sizes for word in ("--size", size)]
        return ["federate", "experiment", name, base, "text.txt", "--test", "text.txt", *flags, "--out", out, *more]

    return command


def table_of(title, experiment, marks):
    tests = [("north", "256")] * len(marks[0].values)
    (table,) = [one for one in tables(ExperimentResults(experiment, {}, {}, tests, marks)) if one.title == title]
    return table


def test_a_claim_is_judged_by_its_paired_interval_and_only_at_equal_attention():
    marks = [
        ArmScores("mag", None, [True] * 15 + [False] * 15),
        ArmScores("fedavg", None, [False] * 30),
        ArmScores("fedprox", None, [True] * 30),
        ArmScores("ffa_lora", None, [False] * 14 + [True] * 16),
        ArmScores("fedssi", None, [False] * 30, window=64),
    ]
    verdicts = [row[-1] for row in table_of("The paper's claims", "needles", marks).rows]
    assert verdicts[:3] == ["reproduced", "not reproduced", "undecided"]
    assert "spans differ" in verdicts[3] and verdicts[4] == "not tested: add the arm fedala"
    accuracies = table_of("Right answers", "needles", marks).rows
    assert [row[1] for row in accuracies[:5]] == ["full"] * 4 + ["64"] and accuracies[-1][::2] == ["chance", "25.0%"]


@pytest.mark.parametrize(("lost", "expected"), [(1, "reproduced"), (10, "undecided"), (40, "not reproduced")])
def test_averaging_is_cheap_only_if_the_interval_rules_out_a_cost_of_five_points(lost, expected):
    marks = [
        ArmScores("mag", None, [False] * lost + [True] * (200 - lost)),
        ArmScores("mag, before averaging", "north", [True] * 200),
    ]
    assert table_of("The paper's claims", "needles", marks).rows[-1][-1] == expected


def test_a_stream_can_fall_further_and_still_have_the_higher_loss():
    falling = ArmScores("mag", None, [[4.0, 3.0], [4.1, 3.1], [4.2, 3.1]])
    level = [[2.0, 2.0], [2.1, 2.1], [2.0, 2.0]]
    marks = [falling, ArmScores("fedavg", None, level), ArmScores("mag_frozen_lora", None, level)]
    assert table_of("The paper's claims", "streaming", marks).rows[0][-1] == "reproduced"
    assert table_of("The paper's claims", "ablations", marks).rows[0][-1] == "not reproduced"


@pytest.mark.parametrize("template", ALL_TEMPLATES)
def test_the_right_letter_lists_the_right_value_and_follows_no_pattern(template):
    letters = set()
    for seed in range(40):
        drawn = ALL_TEMPLATES[template](Random(0))
        plain = drawn.questions[0]
        (question,) = with_letters(drawn, Random(seed)).questions
        letter = question.options[question.right]
        assert f"\n{letter}) {plain.options[plain.right]}\n" in question.text and question.text.endswith("Answer:")
        letters.add(letter)
    assert letters == set("ABCD")


def test_the_arm_fednl_is_the_default_federation():
    assert Plan.of(**trial_plan("fednl", {}, {})) == starting_plan()


def test_short_rounds_do_the_work_of_the_plans_own():
    assert trial_plan("fednl_short", {"rounds": 3, "epochs": 2}, {}) == {"rounds": 30, "epochs": 0.2, "steps": None}
    assert trial_plan("central", {"rounds": 3, "epochs": 2}, {}) == {"rounds": 1, "epochs": 6, "steps": None}
    assert trial_plan("fednl", {"steps": 12}, {"round_parts": 4})["steps"] == 3
    assert edges({"lr": [1, 2, 3], "seed": [0], "penalty": [1, 2]}, {"lr": 2, "seed": 0, "penalty": 2}) == ["penalty"]


@pytest.mark.parametrize(
    ("tune", "named"),
    [
        ({"all": {"lr": 0.1}}, "must list"),
        ({"lr": [0.1]}, "under tune 'lr'"),
        ({"fednl": {"lr": [0.1, 99]}}, "--lr must be between"),
        ({"fednl": {"rate": [0.1]}}, "'rate'"),
        ({"fednl": {"round_parts": [0]}}, "round_parts"),
        ({"all": {"seed": list(range(101))}}, "more than 100"),
    ],
)
def test_a_faulty_grid_is_refused(tune, named):
    with pytest.raises(InputError, match=named):
        arm_grids(["fednl"], tune, {})


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_result_and_a_wider_grid_keeps_its_trials(cli, words, monkeypatch):
    def command(rates, out):
        flags = ["--arms", "fednl_plain", "--window", 8, "--set", "graft.memory_features=16", "--json"]
        return words("needles", *flags, "--set", f"tune.all.lr={json.dumps(rates)}", out=out)

    def stop_at(owner, name, stop):
        calls = []
        original = getattr(owner, name)

        def counted(*arguments, **options):
            calls.append(name)
            if len(calls) == stop:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    unbroken = cli(*command([0.001, 0.1], "unbroken")).json()
    (chosen,) = [trial for trial in unbroken["trials"] if trial["is_chosen"]]
    assert chosen["loss"] < max(trial["loss"] for trial in unbroken["trials"]) and chosen["edges"] == ["lr"]
    fits = stop_at(LocalTrainer, "fit", 4)  # at the second site of the first trial's second round
    scorings = stop_at(running, "choose", 3)
    assert [cli(*command([0.001, 0.1], "out")).code for _ in range(2)] == [130, 130]
    assert cli(*command([0.001, 0.1], "out")).json() == unbroken
    assert len(fits) == 8 + 1 and len(scorings) == len(unbroken["tests"]) + 1
    assert len(cli(*command([0.001, 0.01, 0.1], "out")).json()["trials"]) == 3 and len(fits) == 8 + 1 + 4


@pytest.mark.slow
def test_each_site_is_also_tested_with_the_weights_that_it_sent(cli, words, monkeypatch):
    tested = []

    def choose(model, memories, item):
        tested.append((item.site, WeightLayout(model, Plan()).flatten(copy_of(model))))
        return [0]

    monkeypatch.setattr(running, "choose", choose)
    assert cli(*words("needles", "--arms", "mag", "--window", "none", "--rounds", 1)).code == 0
    (_, average), *_ = tested
    own = dict(tested[-4:])  # The last four tests are two for each site.
    assert len(own) == 2 and not any(np.array_equal(weights, average) for weights in own.values())
    np.testing.assert_allclose(np.mean(list(own.values()), 0), average, atol=1e-6)


@pytest.mark.slow
def test_the_cost_of_averaging_is_also_tested_when_lora_stays_local(cli, words):
    outcome = cli(*words("needles", "--arms", "mag", "--window", "none", "--rounds", 1, "--set", "share=gates"))
    assert outcome.code == 0
    assert "mag, before averaging" in outcome.out and "add the arm mag" not in outcome.out


@pytest.mark.slow
def test_a_trial_that_fails_leaves_the_others(cli, words, monkeypatch):
    fit = LocalTrainer.fit
    monkeypatch.setattr(LocalTrainer, "fit", lambda self, *more: 1 / (self.plan.lora_lr < 1) and fit(self, *more))
    outcome = cli(*words("needles", "--arms", "fedavg", "--rounds", 1, "--set", "tune.all.lora_lr=[1,0.001]", "--json"))
    assert [(one["loss"] is None, one["is_chosen"]) for one in outcome.json()["trials"]] == [
        (True, False),
        (False, True),
    ]
    assert cli(*words("needles", "--arms", "fedavg", "--set", "lora_lr=1")).code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "name", "window", "shown"),
    [
        ("averaging", "needles", 8, "Each site alone"),
        ("paper", "needles", "none", "more needles"),
        ("streaming", "streaming", "none", "falls further"),
        ("ablations", "ablations", "none", "Training LoRA"),
    ],
)
def test_the_recipes_run(cli, words, recipe, name, window, shown):
    """Their whole grids are checked, and one trial of each arm is run."""
    path = RECIPES / f"{recipe}.toml"
    settings = read_config_file(path)
    grids = arm_grids(settings["arms"], settings["tune"], {})
    flags = ["--config", path, "--window", window, "--rounds", 1, "--set", "graft.memory_features=16"]
    for arm, grid in settings["tune"].items():
        flags += [word for key, values in grid.items() for word in ("--set", f"tune.{arm}.{key}={values[:1]}")]
    outcome = cli(*words(name, *flags, "--set", "tune.all.round_parts=[1]"))
    assert outcome.code == 0, outcome.err
    report = Path("out", f"{name}.html").read_text()
    assert shown in report and "not tested" not in report and all(f">{arm}" in report for arm in grids)
