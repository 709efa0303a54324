"""The table of all memories."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from nestling import lab, memory
from nestling.lab.memory_table import columns
from nestling.lab.memory_table.plan import TablePlan
from nestling.lab.memory_table.tuning import RateSearch
from nestling.memory import registry
from nestling.training.config_file import read_config_file
from nestling.training.sizing import count_parameters, model_config
from tests.lab.test_babilong import write_questions
from tests.training.small_run import TEXT

ROOT = Path(__file__).parents[2]
EVERY_KIND = """
title = "<i>small"
memories = ["delta"]
state = 400
against = "delta"
seeds = 2
steps = 2
[variants]
plain = { mixer = "hope", options.erase = false }
[columns]
mqar = { task = "mqar", pairs = 2, batch_size = 2, test_examples = 8, lr = [0.01] }
qa1 = { task = "qa1", length = 64, batch_tokens = 64, test_length = 96, lr = [0.01] }
perplexity = { task = "perplexity", vocab_size = 300, length = 32, valid_tokens = 64, lr = [0.01] }
speed = { task = "speed", vocab_size = 300, length = 32 }
"""


def search(score_at):
    found = RateSearch([1.0, 3.0, 9.0])
    while rates := found.untried():
        found.scores |= {rate: score_at(rate) for rate in rates}
    return found


def test_a_grid_grows_to_hold_its_best_rate_but_not_along_a_plateau():
    peaked = search(lambda rate: -abs(math.log(rate / 27)))
    assert (peaked.best, max(peaked.scores), peaked.is_at_edge) == (27, 81, False)
    level = search(lambda rate: 1.0)
    assert (level.best, len(level.scores), level.is_at_edge) == (3, 3, False)
    assert search(lambda rate: rate).is_at_edge


def test_every_memory_gets_a_row_of_the_same_state_and_parameters():
    plan = TablePlan(only=("perplexity",))
    rows = plan.create_rows()
    (column,) = plan.create_columns()
    assert [row.name for row in rows] == memory.names()
    for row in rows:
        assert row.state() == pytest.approx(plan.state, rel=0.12), row
        settings = column._training(row)
        assert count_parameters(model_config(settings, settings.vocab_size)) == pytest.approx(120_000, rel=0.005), row


@pytest.mark.slow
@pytest.mark.parametrize("path", [None, *sorted((ROOT / "recipes/table").glob("*.toml"))], ids=str)
def test_the_default_table_and_the_recipes_are_sound(path, monkeypatch):
    monkeypatch.setattr(registry, "_CLASSES", dict(registry._CLASSES))
    runpy.run_path(str(ROOT / "recipes/table/first_hope.py"))
    plan = TablePlan.of(read_config_file(path) if path else {})
    rows = plan.create_rows()
    assert len(rows) > 1
    for column in plan.create_columns():
        for row in rows:
            column.check(row)


def test_validation_chooses_the_rate_and_differences_are_paired_by_seed(tmp_path, monkeypatch):
    def fit(terms, folder, progress):
        trial = terms["trial"]
        best = 0.09 if trial["arm"] == "memory:delta" else 0.01
        accuracy = 0.1 * trial["seed"] + trial["lr"]  # The test score would choose the highest rate.
        return {"scores": {"valid": -abs(math.log(trial["lr"] / best)), "accuracy": accuracy}}

    monkeypatch.setattr(columns, "fit", fit)
    recall = {"task": "mqar", "lr": 0.01}
    found = lab.table(out=tmp_path, memories=["delta", "oja"], columns={"mqar": recall}, against="oja")
    delta, oja = (row.entries["mqar"] for row in found.rows)
    assert (delta.rate, list(delta.valid_by_rate)) == (0.09, [0.003333, 0.01, 0.03, 0.09, 0.27])
    assert oja.scores == pytest.approx([0.01, 0.11, 0.21])
    assert oja.interval == pytest.approx((0, 0.11 + 0.2484), abs=1e-4)
    assert delta.gap_interval == pytest.approx((0.08, 0.08))
    assert oja.gap is None


@pytest.mark.slow
def test_every_kind_of_column_runs_and_is_reused(cli, monkeypatch):
    Path("table.toml").write_text(EVERY_KIND)
    Path("test.txt").write_text(TEXT[:3000])
    write_questions("qa1_some_test.txt", 4)
    command = ["lab", "table", "text.txt", "--test=test.txt", "--babi=.", "--config=table.toml", "--out=out"]
    found = cli(*command, "--json").json()
    assert found == json.loads(Path("out/table.json").read_text())
    for row in found["rows"]:
        assert all(len(entry["scores"]) == 2 and not entry["diverged"] for entry in row["entries"].values())
        assert 50 < row["entries"]["perplexity"]["mean"] < 330
    assert "<i>" not in Path("out/table.html").read_text()

    monkeypatch.setattr("nestling.lab.memory_table.running._work", lambda *_: pytest.fail("a run was repeated"))
    assert "Differences from delta" in cli(*command).out
    Path("table.toml").write_text(EVERY_KIND.replace("test_length = 96", "test_length = 20"))
    assert "test_length" in cli(*command).refusal()


@pytest.mark.slow
def test_a_plugins_memory_gets_its_row_on_workers(tmp_path):
    config = tmp_path / "table.toml"
    config.write_text(EVERY_KIND.replace('memories = ["delta"]', ""))
    command = [sys.executable, "-m", "nestling", "--plugin", ROOT / "examples/own_memory.py", "lab", "table"]
    flags = ["--config", config, "--columns=mqar", "--seeds=1", "--workers=2", "--out", tmp_path / "out", "--json"]
    found = json.loads(subprocess.run([*command, *flags], capture_output=True, check=True).stdout)
    assert {"channel_delta", "hope", "attention"} <= {row["name"] for row in found["rows"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("rows = 3", "rows"),
        ('memories = ["nope"]', "nope"),
        ('only = ["nope"]', "nope"),
        ('only = ["qa1"]', "--babi"),
        ('only = ["perplexity"]', "--test"),
        ('against = "nope"', "nope"),
        ("state = 100\nwidth = 8", "not both"),
        ('columns.a = { task = "nope" }', "nope"),
        ('columns.a = { task = "mqar", seed = 1 }', "seed"),
        ('columns.a = { task = "mqar", lr = "fast" }', "lr"),
        ('variants.a = { mixer = "hope", options.colour = 1 }', "colour"),
    ],
)
def test_a_mistake_is_refused_before_any_run(config, message, cli):
    Path("table.toml").write_text(config if "memories" in config else f'memories = ["delta"]\n{config}')
    assert message in cli("lab", "table", "--config=table.toml", "--out=out").refusal()
    assert not Path("out").exists()
