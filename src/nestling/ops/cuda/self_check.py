"""The first call of each kind is tried on a small random problem, and compared with the `torch` back end."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from nestling.errors import RunFailed
from nestling.ops.backends import no_autocast
from nestling.ops.compiling import never_compiled
from nestling.ops.cuda.tuning import untuned
from nestling.ops.deep_rule import DeepRule, DeepState, DeepWeights, Tokens

Primitive = Callable[..., Any]

ROWS = 2
LENGTH = 37
HEADS = 2
_TOLERANCES = {False: 5e-3, True: 5e-2}  # by `coarse`. Even in float32, fla's products are TF32.
_PATIENCE_SECONDS = 10
_passed: set[Hashable] = set()

logger = logging.getLogger(__name__)


@never_compiled
def check_deep(
    ours: Primitive, plain: Primitive, tokens: Tokens, weights: DeepWeights, rule: DeepRule, coarse: bool
) -> None:
    _, memories, dim, hidden = weights.w_in.shape
    moves = tokens.momentum is not None

    def problem(noise: Callable[..., Tensor], length: int) -> tuple[Any, ...]:
        vectors = F.normalize(noise(3, ROWS, length, HEADS, dim), dim=-1)
        rate, decay, momentum = noise(3, ROWS, length, HEADS)
        w_in = noise(HEADS, memories, dim, hidden) / hidden**0.5
        w_out = noise(HEADS, memories, hidden, dim) / dim**0.5 / 2
        change, anchor, velocity = noise(3, ROWS, HEADS, memories, 2 * dim * hidden) / dim**0.5 / 10
        clock = torch.arange(ROWS, device=rate.device) % rule.period
        return (
            Tokens(vectors[0], vectors[1], vectors[2], rate - 2, decay + 3, momentum if moves else None),
            DeepWeights(w_in, w_out, noise(HEADS, 2, dim) / 2),
            *(rule, DeepState(change, anchor, velocity if moves else None, clock)),
            *(noise(ROWS, length) > -1, noise(ROWS, length) > 1.5),
        )

    _check(("deep_memory", rule, dim, hidden, moves), tokens.q, coarse, lambda *x: ours(*x, coarse), plain, problem)


@never_compiled
def check_scan(ours: Primitive, plain: Primitive, given: Sequence[Tensor | None], like: Tensor, coarse: bool) -> None:
    """`given` are q, k, v, g, a, b and beta. Both functions take those, the state and the resets."""
    sizes = tuple(None if x is None else x.shape[3:] for x in given)

    def problem(noise: Callable[..., Tensor], length: int) -> tuple[Any, ...]:
        q, k, v, g, a, _, beta = (noise(ROWS, length, HEADS, *size or ()) for size in sizes)
        k = F.normalize(k, dim=-1)
        made = F.normalize(q, dim=-1), k, v, F.logsigmoid(g + 3), -k * a.sigmoid() if sizes[4] else a, k, beta.sigmoid()
        inputs = (None if size is None else x for size, x in zip(sizes, made, strict=True))
        return *inputs, noise(ROWS, HEADS, k.shape[3], v.shape[3]), noise(ROWS, length) > 1.5

    _check(("scan", *sizes), like, coarse, lambda *x: ours(*x, coarse), plain, problem)


def _check(
    kind: tuple[Any, ...], like: Tensor, coarse: bool, ours: Primitive, plain: Primitive, problem: Primitive
) -> None:
    """A stretch of tokens, and then a single one.

    Gradients are compared only if the caller takes them, since the backward kernel is by far the slowest to compile.
    """
    trains = torch.is_grad_enabled()
    key = (kind, like.device, coarse, trains)
    if key in _passed:
        return
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(like.device)

    # Activation checkpointing must not count this work, which its second pass would not repeat.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), no_autocast(like), unhooked, untuned(), _explaining_a_wait():
        for length in (LENGTH, 1):
            inputs = problem(noise, length)
            found, expected = (_results(run, inputs, trains and length > 1) for run in (ours, plain))
            errors = [(x - y).abs().max() / y.abs().max().clamp(min=1) for x, y in zip(found, expected, strict=True)]
            error = float(torch.stack(errors).max())
            if not error <= _TOLERANCES[coarse]:
                raise RunFailed(
                    f"the cuda back end's {kind[0]} differs from torch's by {error:.2g} on {like.device}, "
                    "so it was not used.\nChoose the back end torch, and please report this."
                )
    _passed.update([key, (kind, like.device, coarse, False)])  # A check of training covers inference too.


@contextmanager
def _explaining_a_wait() -> Iterator[None]:
    message = "compiling the GPU's kernels for this size, which can take minutes; they are kept for later runs"
    timer = threading.Timer(_PATIENCE_SECONDS, logger.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _results(run: Primitive, inputs: Any, trains: bool) -> list[Tensor]:
    inputs = pytree.tree_map_only(Tensor, lambda x: x.clone().requires_grad_(trains and x.is_floating_point()), inputs)
    with torch.set_grad_enabled(trains):
        results = [x.float() for x in pytree.tree_leaves(run(*inputs)) if x is not None]
        if trains:
            waves = (torch.arange(x.numel(), device=x.device).view_as(x).sin() for x in results)
            total = torch.stack([(x * wave).sum() for x, wave in zip(results, waves, strict=True)]).sum()
            leaves = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor) and x.requires_grad]
            results += torch.autograd.grad(total, leaves, materialize_grads=True)
    return [x.detach() for x in results]
