"""Seeded inputs for the primitives, and the comparison with the float64 token loop."""

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from nestling import ops
from nestling.testing import relative_error


def flags(batch, length, holes=False, resets=False):
    return {
        "mask": torch.rand(batch, length) > 0.25 if holes else None,
        "reset": torch.rand(batch, length) < 0.06 if resets else None,
    }


def scan_inputs(shape, erase="b=k", per_channel=False, transposed=False, **flagged):
    batch, length, heads, key_dim, value_dim = shape
    k = F.normalize(torch.randn(batch, length, heads, key_dim), dim=-1)
    inputs = {
        "q": torch.randn(batch, length, heads, value_dim if transposed else key_dim),
        "k": k,
        "v": torch.randn(batch, length, heads, value_dim),
        "g": -0.2 * torch.rand(k.shape if per_channel else k.shape[:3]),
        "state": torch.randn(batch, heads, key_dim, value_dim),
        **flags(batch, length, **flagged),
    }
    if erase == "beta":
        return {**inputs, "beta": 2 * torch.rand(k.shape[:3])}
    if erase is not None:
        inputs["a"] = -0.5 * k + 0.3 * F.normalize(torch.randn(k.shape), dim=-1)
    if erase == "b":
        inputs["b"] = F.normalize(k + 0.1 * torch.randn(k.shape), dim=-1)
    return {**inputs, "transposed": transposed}


def deep_inputs(shape, rule, momentum=False, **flagged):
    batch, length, heads, dim, hidden = shape
    q, k, v = (F.normalize(torch.randn(batch, length, heads, dim), dim=-1) for _ in range(3))
    rate, decay, mu = torch.randn(3, batch, length, heads)
    # Scaled so that the clipped lengths fall on both sides of one.
    weights = ops.DeepWeights(
        torch.randn(heads, rule.memories, dim, hidden) * 2 * hidden**-0.5,
        torch.randn(heads, rule.memories, hidden, dim) * 0.5 * dim**-0.5,
        torch.randn(heads, 2, dim) * 0.5,
    )
    change, anchor, velocity = 0.1 * dim**-0.5 * torch.randn(3, batch, heads, rule.memories, 2 * dim * hidden)
    clock = torch.arange(batch) * 3 % rule.period
    return {
        "q": q,
        "k": k,
        "v": 0.6 * v,
        "rate": rate - 1,
        "decay": decay + 3,
        "momentum": mu if momentum else None,
        "weights": weights,
        "rule": rule,
        "state": ops.DeepState(change, anchor, velocity if momentum else None, clock),
        **flags(batch, length, **flagged),
    }


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def results_and_gradients(function, inputs, backend, dtype=torch.float32):
    """Every result, and every input's gradient for a fixed random weighting of the results, by name."""
    inputs = pytree.tree_map(lambda x: x.detach().to(dtype).requires_grad_() if is_float(x) else x, inputs)
    results = _named(function(**inputs, backend=backend), "result")
    generator = torch.Generator().manual_seed(1)
    total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results.values() if x.requires_grad)
    leaves = {name: x for name, x in _named(inputs, "gradient").items() if is_float(x)}
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    return results | dict(zip(leaves, gradients, strict=True))


def assert_matches_oracle(function, inputs, backend, tolerance=1e-4, dtype=torch.float32):
    expected = results_and_gradients(function, inputs, "reference", torch.float64)
    actual = results_and_gradients(function, inputs, backend, dtype)
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert not {name: error for name, error in errors.items() if not error < tolerance}


def _named(tree, prefix):
    leaves = pytree.tree_leaves_with_path(tree)
    return {prefix + pytree.keystr(path): x for path, x in leaves if isinstance(x, torch.Tensor)}
