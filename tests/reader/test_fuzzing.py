"""Damaged files either open and work, or are refused as the user's mistake."""

import json
import os
import shutil
from contextlib import suppress
from random import Random

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nestling import Reader, graft
from nestling.errors import InputError
from nestling.reader import inspect
from tests.learning.conftest import FIRST, base  # noqa: F401

ROUNDS = 1000 if os.environ.get("THOROUGH") else 25
ODD = [None, True, -1, 0, 3, 10**7, 10**30, 0.5, float("nan"), "", "x", "\ud800", [], [0], [10**9], [[]], {}, {"a": 1}]


def mangled(value, random):
    """JSON with one part changed or gone."""
    if not isinstance(value, dict | list) or not value or random.random() < 0.02:
        return random.choice(ODD)
    key, value = random.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    if random.random() < 0.1:
        del value[key]
    else:
        value[key] = mangled(value[key], random) if random.random() < 0.5 else random.choice(ODD)
    return value


@pytest.fixture(params=["trained", "graft"])
def source(request, folder, base, tmp_path):  # noqa: F811
    if request.param == "trained":
        return shutil.copytree(folder, tmp_path / "model")
    graft(base, window=8, levels=(8, 16)).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_configs(source):
    clean = json.loads((source / "config.json").read_text())
    for seed in range(ROUNDS):
        (source / "config.json").write_text(json.dumps(mangled(clean, Random(seed))))
        with suppress(InputError):
            assert Reader(source).read("Line 1").tokens


def test_memory_files(source, text, tmp_path):
    reader, path = Reader(source), tmp_path / "m"
    reader.read(text, max_tokens=45)
    reader.learn(FIRST)
    reader.learn(FIRST, "least_squares", epochs=1)
    reader.save(path)
    clean, tensors = path.read_bytes(), load_file(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    counts = sorted(name for name, tensor in tensors.items() if not tensor.is_floating_point())
    for seed in range(3 * ROUNDS):
        random, path = Random(seed), tmp_path / f"damaged{seed % 2}"
        path.unlink(missing_ok=True)
        if seed % 3 == 0:
            at = random.randrange(8 + int.from_bytes(clean[:8], "little"))
            path.write_bytes(clean[:at] + random.choice([b"9", b"0", b"\xff", b'"', b"x"]) + clean[at + 1 :])
        elif seed % 3 == 1:
            name = random.choice(sorted({"graft", "taught"} & metadata.keys()))
            save_file(tensors, path, metadata | {name: json.dumps(mangled(json.loads(metadata[name]), random))})
        else:
            name = random.choice(counts)
            save_file(
                tensors | {name: tensors[name].clone().fill_(random.choice([-1, 0, 1, 7, 2**40, 2**62]))},
                path,
                metadata,
            )
        with suppress(InputError):
            inspect(path)
        with suppress(InputError):
            again = Reader.from_model(reader.model, reader.tokenizer, path)
            assert again.read("Line 1").tokens and again.predict(["aaaa"])
