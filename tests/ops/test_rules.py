"""The token loops themselves, against the equations."""

import math

import pytest
import torch
import torch.nn.functional as F

from nestling import ops
from nestling.ops.deep_rule import pack
from nestling.testing import relative_error
from tests.ops.cases import deep_inputs, scan_inputs

EVERY_BACKEND = pytest.mark.parametrize("name", ["reference", "torch", "native"])


@EVERY_BACKEND
def test_the_delta_rule_overwrites(name):
    k = torch.tensor([1.0, 0.0]).expand(1, 2, 1, 2)
    v = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).view(1, 2, 1, 2)
    out, _ = ops.gated_delta_rule(k, k, v, torch.zeros(1, 2, 1), torch.ones(1, 2, 1), backend=name)
    assert out.flatten().tolist() == [1, 2, 3, 4]


@EVERY_BACKEND
def test_without_writes_three_halvings_leave_an_eighth(name):
    inputs = scan_inputs((1, 3, 1, 4, 4), "beta")
    inputs |= {"g": torch.full((1, 3, 1), math.log(0.5)), "beta": torch.zeros(1, 3, 1)}
    assert relative_error(ops.gated_delta_rule(**inputs, backend=name)[1], inputs["state"] / 8) < 1e-6

    inputs = deep_inputs((1, 3, 1, 4, 4), ops.DeepRule(2, erase=True))
    inputs |= {"rate": torch.full((1, 3, 1), -torch.inf), "decay": torch.zeros(1, 3, 1)}
    assert relative_error(ops.deep_memory(**inputs, backend=name)[2].change, inputs["state"].change / 8) < 1e-7


def test_the_gated_delta_rule_is_the_published_one():
    x = scan_inputs((1, 9, 1, 5, 3), "beta")
    out, final = ops.gated_delta_rule(**x, backend="reference")
    state = x["state"][0, 0]
    for t, (q, k, v, g, beta) in enumerate(zip(*(x[n][0, :, 0] for n in ("q", "k", "v", "g", "beta")), strict=True)):
        state = g.exp() * (torch.eye(5) - beta * k.outer(k)) @ state + beta * k.outer(v)
        assert relative_error(out[0, t, 0], q @ state) < 1e-6
    assert relative_error(final[0, 0], state) < 1e-6


def clip(x):
    return x / x.norm().clamp(min=1)


def spelled_out(x):
    """One head of one row from an empty state, with autograd for the inner gradient. Shares no code with `ops`."""
    rule, (w_in, w_out, readout) = x["rule"], x["weights"]
    trained = {name: (w_in[0, m], w_out[0, m]) for m, name in enumerate(("main", *rule.adaptive))}
    change, velocity = ({name: [torch.zeros_like(w) for w in trained[name]] for name in trained} for _ in range(2))
    outputs, surprises, anchored = [], [], {}

    def current(name):
        return [w + e for w, e in zip(trained[name], change[name], strict=True)]

    def read(weights, z):
        return z + F.silu(z @ weights[0]) @ weights[1]

    for t in range(x["q"].shape[1]):
        for name in trained:
            if t % (rule.chunk_size if name == "main" else rule.period) == 0:
                anchored[name] = current(name)
        token = {name: x[name][0, t, 0] for name in ("q", "k", "v", "rate", "decay")}
        for name in rule.adaptive:
            if name in "qkv":
                token[name] = F.normalize(read(anchored[name], token[name]), dim=0)
            else:
                token[name] = token[name] + readout[0, int(name == "decay")] @ read(anchored[name], x["k"][0, t, 0])
        k, eta, alpha = token["k"], rule.max_rate * token["rate"].sigmoid(), token["decay"].sigmoid()
        mu = 0 if x["momentum"] is None else x["momentum"][0, t, 0].sigmoid()
        for name, weights in anchored.items():
            target = read(weights, token["v"]) if rule.self_target or name != "main" else token["v"]
            p = (k @ weights[0]).requires_grad_()
            y = k + F.silu(p) @ weights[1]
            loss = (y - target).square().sum() / 2
            d_p, d_y = torch.autograd.grad(loss, (p, y))
            a = F.silu(p).detach()
            for i, (z, error) in enumerate([(k, clip(d_p)), (clip(a), clip(d_y) / a.norm().clamp(min=1))]):
                velocity[name][i] = mu * velocity[name][i] - (1 - mu) * eta * z.outer(error)
                keep = alpha * torch.eye(len(z), dtype=z.dtype) - rule.erase * eta * z.outer(z)
                change[name][i] = keep @ change[name][i] + velocity[name][i]
            if name == "main":
                surprises.append(loss.detach())
        outputs.append(read(current("main") if rule.read == "token" else anchored["main"], token["q"]))
    return torch.stack(outputs), torch.stack(surprises), torch.stack([pack(layers) for layers in change.values()])


@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        ops.DeepRule(4, max_rate=0.25),
        ops.DeepRule(3, read="chunk_start"),
        ops.DeepRule(
            2, erase=True, self_target=True, adaptive=("decay", "k", "v", "rate", "q"), projection_chunk_size=6
        ),
    ],
    ids=["titans", "chunk-start", "hope"],
)
def test_the_deep_memory_descends_its_inner_loss(rule, momentum):
    inputs = deep_inputs((1, 14, 1, 6, 9), rule, momentum) | {"state": None}
    out, surprise, state = ops.deep_memory(**inputs, backend="reference")
    for actual, expected in zip(
        (out[0, :, 0], surprise[0, :, 0], state.change[0, 0]), spelled_out(inputs), strict=True
    ):
        assert relative_error(actual, expected) < 1e-5


def test_the_torch_back_end_has_second_derivatives():
    x = scan_inputs((1, 5, 1, 2, 2), "beta", resets=True)
    leaves = [x[name].double().requires_grad_() for name in ("q", "k", "v", "g", "beta", "state")]
    assert torch.autograd.gradgradcheck(lambda *x: ops.gated_delta_rule(*x, backend="torch"), leaves, fast_mode=True)

    y = deep_inputs((1, 5, 1, 2, 3), ops.DeepRule(2, erase=True, self_target=True, adaptive=("k",)), momentum=True)
    leaves = [y[name].double().requires_grad_() for name in ("q", "k", "v", "rate", "decay", "momentum")]
    assert torch.autograd.gradgradcheck(
        lambda *x: ops.deep_memory(*x, y["weights"], y["rule"], backend="torch")[0], leaves, fast_mode=True
    )
