"""The arms against the study's totals and equations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nestling import lab, memory
from nestling.lab import Trial
from nestling.lab.arms import CELLS
from nestling.testing import relative_error

D = 16
TOTALS = {"deltanet": 24_546, "gated_deltanet": 26_658, "armed_gdn": 27_618, "dg_rank": 30_816, "dg_diag": 30_816}
TOTALS |= {"mamba2_ref": 30_208, "mamba2_ref_noconv": 29_632, "mamba2_official": 29_936, "armed_dg_rank": 31_776}


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        *(({"task": "mqar", "arm": arm}, total) for arm, total in TOTALS.items()),
        ({"task": "haystack", "arm": "armed_gdn"}, 49_508),
        ({"task": "haystack", "arm": "armed_gdn_fwd", "length": 256}, 55_652),
        ({"task": "haystack", "arm": "armed_gdn", "length": 512}, 63_844),
        ({"task": "haystack", "arm": "attention"}, 43_040),
        ({"task": "s5", "arm": "armed_gdn", "depth": 8}, 702_980),
    ],
    ids=str,
)
def test_parameters_are_the_published_totals(settings, total):
    assert sum(weight.numel() for weight in Trial.of(**settings).create_model().parameters()) == total


def convolved(projection, x):
    y = F.linear(x, projection.weight, projection.bias)
    if projection.taps is None:
        return y
    padded = F.pad(y.T, (len(projection.taps) - 1, 0))
    return F.silu(F.conv1d(padded, projection.taps.permute(2, 1, 0), projection.tap_bias[0], groups=y.shape[1])).T


def by_the_equations(name, cell, x):
    """One row, with S as value x key."""
    q, k, v = (convolved(part, x) for part in (cell.q, cell.k, cell.v))
    state = torch.zeros(8, 4, 16) if "mamba" in name else torch.zeros(D, D)
    outputs = []
    for t, token in enumerate(x):
        if "mamba" in name:
            step = F.softplus(cell.step(token) + cell.step_bias)[:, None]
            heads = v[t].view(8, 4)
            state = (-step * cell.log_decay_scale.exp()[:, None]).exp()[..., None] * state + (step * heads)[
                ..., None
            ] * k[t]
            outputs.append((state @ q[t] + cell.skip[:, None] * heads).flatten() * F.silu(cell.gate(token)))
            continue
        w = 1 if cell.decay is None else cell.decay(token).sigmoid()
        state = state * w
        if "dg_" in name:
            kappa = cell.direction(token).tanh() / D**0.5
            a = cell.rate(token).sigmoid() * w
            state = state - ("rank" in name) * (state @ (a * kappa)).outer(kappa) + v[t].outer(k[t].tanh() / D**0.5)
        else:
            key = k[t] / k[t].norm()
            state = state + cell.rate(token).sigmoid() * (v[t] - state @ key).outer(key)
        outputs.append(state @ (q[t].tanh() / D**0.5))
    return cell.out(torch.stack(outputs))


@pytest.mark.parametrize("name", sorted(CELLS.keys() - {"mamba2_official"}))
def test_a_cell_on_the_native_scan_is_its_equations(name):
    cell = CELLS[name](D, "native")
    x = (3 * torch.randn(12, D)).requires_grad_()
    actual = cell(x[None], slice(None))[0]
    expected = by_the_equations(name, cell, x)
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected))) < 1e-4


@pytest.mark.parametrize("slots", [[11], [0, 7]])
def test_mamba_at_a_few_slots_is_its_equations(slots):
    cell = CELLS["mamba2_ref"](D, "native")
    x = (3 * torch.randn(12, D)).requires_grad_()
    actual = cell(x[None], torch.tensor(slots))[0]
    expected = by_the_equations("mamba2_ref", cell, x)[slots]
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected))) < 1e-4


@pytest.mark.parametrize(("arm", "is_reused"), [("gated_delta", True), ("hope", False), ("mag", False)])
def test_a_run_of_the_first_release_is_reused_only_if_its_memory_starts_the_same(arm, is_reused):
    assert (Trial.of(task="mqar", arm=arm).terms()["code"] == "") == is_reused


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("arm", ["armed_gdn", "mamba2_ref", "attention_rotary", "lstm", "hope"])
@torch.no_grad()
def test_computing_only_the_answers_changes_nothing_and_only_two_way_arms_see_ahead(arm, causal):
    trial = Trial.of(task="mqar", pairs=4, queries=2, arm=arm, layers=2, causal=causal)
    model = trial.create_model()
    inputs, targets = map(torch.tensor, trial.create_task().sample(np.random.default_rng(0), 3))
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    logits = model(inputs, targets >= 0)
    everywhere = model(inputs, torch.ones_like(inputs, dtype=torch.bool)).view(*inputs.shape, 63)
    assert relative_error(logits, everywhere[targets >= 0]) < 1e-5
    inputs[:, 12:] = 7
    assert (relative_error(model(inputs, targets >= 0), logits) < 1e-6) == (causal or arm in ("lstm", "hope"))


def test_every_registered_memory_is_an_arm():
    arms = lab.arm_names()
    assert all(name in arms or f"memory:{name}" in arms for name in memory.names())
    layer = Trial.of(task="mqar", arm="memory:attention").create_model().blocks[0].cell.layer
    assert isinstance(layer, memory.Attention)


@pytest.mark.parametrize(
    "arm", ["armed_gdn", "dg_diag", "mamba2_ref", "gated_delta", "mamba2", "rwkv7", "titans", "hope"]
)
@torch.no_grad()
def test_forgetting_decides_how_far_a_token_reaches(arm):
    def reach(forgetting):
        torch.manual_seed(0)
        cell = Trial.of(task="mqar", arm=arm, forgetting=forgetting).create_model().blocks[0].cell
        x = 0.3 * torch.randn(1, 60, 32).repeat(2, 1, 1)
        x[1, :8] = torch.randn(8, 32)
        return float(cell(x, slice(None))[:, -1].diff(dim=0).norm())

    assert reach(0.0025) > 100 * reach(0.4)
