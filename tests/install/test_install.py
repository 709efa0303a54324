"""Other installations than the developer's. These download packages, so only `make test-install` runs them."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.install


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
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


def test_cached_generation_on_the_oldest_transformers(tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = re.search(r"transformers>=([\d.]+)", " ".join(dependencies))[1]
    # It cannot be imported beside the `kernels` package that the newest transformers brings.
    run("-m", "pip", "install", "--target", tmp_path, f"transformers=={oldest}", "kernels<0.11")
    version = run("-c", "import transformers; print(transformers.__version__)", PYTHONPATH=str(tmp_path)).stdout
    assert version.startswith(oldest)
    tests = ("tests/models/test_generation.py", "tests/models/test_loading.py")
    # The newer huggingface_hub announces a pytest plugin that the older one, now in front of it, lacks.
    run("-m", "pytest", "-q", *tests, PYTHONPATH=str(tmp_path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
