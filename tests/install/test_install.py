"""Other installations than the developer's. These download packages, so only `make test-install` runs them."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.install


def run(*arguments, python=sys.executable, cwd=ROOT, **environment):
    command = [python, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_without_a_compiler_it_installs_trains_and_says_so_once(tmp_path):
    target = tmp_path / "packages"
    run("-m", "pip", "install", "--no-deps", "--target", target, ROOT, CXX=str(tmp_path / "no-compiler"))
    # -S keeps the editable install, with its kernels, out of sight.
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    done = run("-S", "-m", "nestling", "train", "--out", tmp_path / "model", "--steps", 2, "--json", PYTHONPATH=path)
    assert json.loads(done.stdout)["backend"] == "torch"
    assert done.stderr.count("compiler") == 1


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_in_a_fresh_environment_it_trains_and_reads_on_the_native_back_end(source, tmp_path):
    if source == "git":
        package = f"git+{ROOT.as_uri()}"
    else:
        run("-m", "build", f"--{source}", "--outdir", tmp_path / "dist")
        (package,) = (tmp_path / "dist").iterdir()
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"

    def inside(*arguments):
        return run("-m", *arguments, python=python, cwd=tmp_path).stdout

    inside("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)
    assert json.loads(inside("nestling", "train", "--out=model", "--steps=2", "--json"))["backend"] == "native"
    assert json.loads(inside("nestling", "read", "model", ROOT / "LICENSE", "--memory=m", "--json"))["tokens"] > 1000
    assert "text" in json.loads(inside("nestling", "generate", "model", "The", "--memory=m", "--json"))
