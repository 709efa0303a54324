import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import nestling


@pytest.mark.parametrize("arguments", [[], ["train", "--help"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "nestling", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: nestling" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_version(cli):
    assert cli("--version") == (0, f"nestling {nestling.__version__}\n", "")


def test_the_demo_prints_both_scores_and_a_sample(cli, capsys, monkeypatch):
    monkeypatch.setattr("nestling.training.preparing.builtin_files", lambda: [Path("text.txt")])
    monkeypatch.setattr(sys, "argv", ["demo.py", "--minutes=0.001", "--max-tokens=300"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"levels on +\d\.\d+ bits per byte.*\n +frozen +\d\.\d+ bits per byte", output)
    assert "class MemoryHandler" in output
