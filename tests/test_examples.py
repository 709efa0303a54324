"""The examples run, at a small size."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.small_run import FLAGS, TEXT

EXAMPLES = Path(__file__).parents[1] / "examples"
OWN_MEMORY = EXAMPLES / "own_memory.py"


@pytest.mark.parametrize(
    ("arguments", "pattern", "count"),
    [
        ("forecast.py --steps 2", r": \d\.\d+ with", 2),
        ("digits.py --steps 1 --seeds 2 --out runs", r"test loss 2\.\d+", 3),
        ("valley.py --limit 40", r"\(1, 0.5, 3\): \d+ and \d+", 1),
    ],
)
def test_an_example_prints_its_scores(monkeypatch, capsys, tmp_path, arguments, pattern, count):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", arguments.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert len(re.findall(pattern, capsys.readouterr().out)) == count


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_a_users_memory_passes_the_contract(tmp_path):
    summary = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", os.devnull, OWN_MEMORY, folder=tmp_path)
    assert int(re.search(r"(\d+) passed", summary)[1]) > 80


def test_a_users_memory_trains_as_a_plugin(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    command = ["train", "text.txt", "--out=model", "--mixer=channel_delta", "--steps=2", "--json", *FLAGS]
    result = json.loads(python("-m", "nestling", "--plugin", OWN_MEMORY, *command, folder=tmp_path))
    assert (result["steps"], result["backend"]) == (2, "native")
