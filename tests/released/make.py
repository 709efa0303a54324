"""Writes the fixtures of a new format version: `python -m tests.released.make tests/released/v2`."""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import nestling
from nestling import lab, memory
from nestling.data import train_tokenizer
from nestling.records import read_record, write_record
from nestling.training import train
from tests.graft.tiny import shaken, tiny_backbone
from tests.models.tiny import tiny_model
from tests.released.uses import LAB, TEXT, USES

SIZES = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}


def models():
    """The trained model has a layer of every memory, so that none of their defaults can change unseen."""
    tokenizer, names = train_tokenizer([TEXT], 260), memory.names()
    layers = {"num_hidden_layers": len(names), "level_layers": [len(names) - 2, len(names) - 1]}
    trained = tiny_model(names, vocab_size=len(tokenizer), **SIZES | layers)
    settings = {"window": 6, "sinks": 2, "levels": (8, 16), "memory_heads": 2, "memory_features": 16, "lora_rank": 2}
    graft = shaken(nestling.graft(tiny_backbone(vocab_size=len(tokenizer)), **settings), 0.1)
    for name, model in (("model", trained), ("graft", graft)):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
        reader = nestling.Reader(name)
        reader.read(TEXT)
        if model is graft:
            reader.learn([("aaaa", "red"), ("zzzz", "blue")])
            reader.study([("Orm", TEXT)], practice=1)
        reader.save(f"{name}.memory")


def checkpoint():
    def stop(description, share):
        if description.startswith("step 3"):
            raise InterruptedError

    Path("text.txt").write_text("".join(f"{day}. {TEXT}" for day in range(40)))
    options = {"levels": (8, 16), "vocab_size": 260, "batch_size": 2, "length": 16, "valid_tokens": 64, "lr": 0.03}
    config, steps = SIZES | {"num_hidden_layers": 2, "chunk_size": 4}, {"steps": 5, "save_every": 1}
    with suppress(InterruptedError):
        train("text.txt", out="checkpoint", config=config, precision="float32", progress=stop, **options | steps)
    record = read_record(path := Path("checkpoint/run.json"))
    record["train"] |= {"paths": ["text.txt"], "files": ["text.txt"]}
    write_record(path, record)


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    with chdir(folder):
        models()
        checkpoint()
        lab.run("mqar", "gated_delta", "lab", **LAB)
    for file in [*folder.rglob(".*lock"), *folder.rglob("*.png")]:
        file.unlink()
    with TemporaryDirectory() as scratch, chdir(shutil.copytree(folder, Path(scratch, "copy"))):
        expected = {name: use() for name, use in USES.items()}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
