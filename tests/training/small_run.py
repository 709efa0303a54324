"""Text and settings for runs that take a second."""

import argparse
import inspect

from safetensors.torch import load_file

TEXT = inspect.getsource(argparse)[:24_000]
CONFIG = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "chunk_size": 8}
OPTIONS = {"levels": (16, 32), "vocab_size": 300, "batch_size": 2, "length": 32, "span": 80, "valid_tokens": 64}
FLAGS = [
    *(f"--set={name}={value}" for name, value in CONFIG.items()),
    *(f"--{name.replace('_', '-')}={str(value).strip('()')}" for name, value in OPTIONS.items()),
]


def weights(folder):
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(folder / "model.safetensors").items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
