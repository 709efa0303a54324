"""Training workloads on a GPU, under bfloat16 autocast."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from nestling import memory, ops
from nestling.bench import peers, workloads
from nestling.bench.spec import Tensors, Workload
from nestling.ops.chunked import deep

BATCH = 8
DIM = 1024
HEADS = 16


def on_gpu(length: int, build: Callable[..., Workload], **options: Any) -> Workload:
    """A run waits for the GPU to finish. The facts gain the peak memory of the weights, the inputs and one run."""
    device = ops.choose_device("auto")
    before = torch.cuda.memory_allocated()
    with device:
        workload = build(length, **options)

    def run() -> Tensors:
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            name, result = next(iter(workload.run().items()))
        return {name: result.float().sum().cpu()}

    if device.type != "cuda":
        return replace(workload, run=run)
    torch.cuda.reset_peak_memory_stats()
    run()
    return replace(
        workload, run=run, facts=workload.facts | {"peak_gpu_bytes": torch.cuda.max_memory_allocated() - before}
    )


def layer(length: int, name: str, backend: str) -> Workload:
    return workloads.sequence_layer(length, DIM, memory.create(name, DIM, HEADS, backend=backend), batch=BATCH)


def compiled_layer(length: int, name: str) -> Workload:
    """The `torch` back end with its chunk compiled. Compiling the loop too would unroll hundreds of them."""
    workload = layer(length, name, "torch")
    eager_chunk = deep._chunk

    def flat_chunk(*arguments: Any) -> tuple[Any, ...]:
        out, surprise, state = eager_chunk(*arguments)
        return out, surprise, state.change, state.velocity  # torch 2.11 returns a `_replace`d tuple empty.

    compiled_chunk = torch.compile(flat_chunk, dynamic=False)

    def chunk(*arguments: Any) -> tuple[Any, ...]:
        out, surprise, change, velocity = compiled_chunk(*arguments)
        return out, surprise, arguments[-1]._replace(change=change, velocity=velocity)

    def run() -> Tensors:
        with patch.object(deep, "_chunk", chunk):
            return workload.run()

    return replace(workload, run=run)


def titans_pytorch(length: int) -> Workload:
    """Its scan is TorchScript, whose fuser writes CUDA code for bfloat16 that does not compile."""
    workload = workloads.sequence_layer(length, DIM, peers.neural_memory(DIM, HEADS, 2 * DIM // HEADS, 16), batch=BATCH)

    def run() -> Tensors:
        with torch.jit.fuser("none"):
            return workload.run()

    return replace(workload, run=run)
