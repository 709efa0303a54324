"""Every fast back end, and every build of the kernels, against the float64 token loop."""

import pytest
import torch
from torch.utils import _pytree as pytree

from nestling import ops
from nestling.ops.pointwise import losses_and_slope, softmax_summary, top_k
from tests.ops.cases import assert_matches_oracle, deep_inputs, flags, is_float, scan_inputs

FLAGS = {"holes": True, "resets": True}
PROJECTIONS = ("k", "v", "rate", "decay")


def hope(chunk_size, adaptive=PROJECTIONS, **options):
    return ops.DeepRule(chunk_size, erase=True, self_target=True, adaptive=adaptive, **options)


SCANS = {
    "one-token": ((2, 1, 2, 16, 16), {"erase": "beta"}),
    "delta": ((2, 75, 2, 64, 64), {"erase": "beta"}),
    "delta-flags": ((3, 63, 2, 32, 48), {"erase": "beta", **FLAGS}),
    "delta-channels": ((2, 37, 1, 20, 7), {"erase": "beta", "per_channel": True, **FLAGS}),
    "hebbian": ((2, 65, 3, 5, 33), {"erase": None}),
    "hebbian-channels": ((2, 40, 1, 16, 16), {"erase": None, "per_channel": True, "resets": True}),
    "erase-at-k": ((1, 130, 2, 16, 200), {"holes": True}),
    "rwkv7": ((2, 50, 2, 24, 40), {"erase": "b", "per_channel": True, **FLAGS}),
    "rwkv7-scalar": ((2, 70, 1, 1, 1), {"erase": "b"}),
    "oja": ((2, 70, 2, 12, 72), {"transposed": True, **FLAGS}),
    "transposed-channels": ((1, 33, 2, 16, 8), {"erase": "b", "per_channel": True, "transposed": True}),
}

DEEP = {
    "titans": ((2, 75, 2, 64, 128), ops.DeepRule(16, max_rate=0.25), {"momentum": True}),
    "titans-one-token": ((3, 1, 2, 16, 32), ops.DeepRule(4), {"momentum": True}),
    "titans-flags": ((3, 90, 2, 5, 19), ops.DeepRule(7, max_rate=0.5), {"momentum": True, **FLAGS}),
    "titans-chunk-start": ((2, 150, 1, 16, 48), ops.DeepRule(64, read="chunk_start", max_rate=0.1), {"momentum": True}),
    "titans-long-spans": ((2, 400, 1, 16, 16), ops.DeepRule(64, max_rate=0.05), {"momentum": True, "holes": True}),
    "hope-long-spans": ((1, 330, 1, 8, 16), hope(64, ("v",)), {}),
    "ttt": ((2, 70, 2, 24, 8), ops.DeepRule(8, max_rate=0.5), {"resets": True}),
    "hope": ((2, 130, 2, 32, 32), hope(16), {}),
    "hope-one-token": ((4, 1, 1, 32, 32), hope(3), {"momentum": True, **FLAGS}),
    "hope-chunk-1": ((2, 70, 2, 16, 16), hope(1), FLAGS),
    "hope-chunk-2": ((2, 9, 1, 80, 17), hope(2, max_rate=0.5), {"momentum": True}),
    "hope-momentum": ((3, 77, 1, 12, 20), hope(5, (*PROJECTIONS, "q")), {"momentum": True, **FLAGS}),
    "hope-two-clocks": ((3, 140, 1, 16, 16), hope(4, projection_chunk_size=24), {"holes": True}),
    "hope-chunk-start": ((2, 85, 1, 16, 16), hope(40, ("decay", "q"), read="chunk_start"), FLAGS),
    "titans-dot": ((2, 40, 1, 16, 24), ops.DeepRule(8, max_rate=0.1, loss="dot"), {"momentum": True, **FLAGS}),
    "titans-huber": ((2, 40, 1, 12, 16), ops.DeepRule(8, max_rate=0.5, loss="huber", huber_limit=0.3), FLAGS),
    "hope-dot": ((2, 40, 1, 12, 16), hope(4, loss="dot"), FLAGS),
    "hope-huber": ((2, 40, 2, 16, 16), hope(16, loss="huber", huber_limit=0.3), {"momentum": True}),
    "titans-chunk-1": ((2, 40, 1, 48, 32), ops.DeepRule(1, max_rate=0.5), {"momentum": True, **FLAGS}),
    "titans-short-chunk-start": ((2, 40, 1, 16, 16), ops.DeepRule(3, read="chunk_start", loss="huber"), FLAGS),
    "hope-chunk-1-two-clocks": ((2, 45, 1, 16, 16), hope(1, projection_chunk_size=6), {"momentum": True}),
    "hope-blocks-two-clocks": ((2, 110, 1, 16, 32), hope(8, projection_chunk_size=40), {"holes": True}),
    "hope-blocks-momentum": ((2, 70, 1, 32, 16), hope(24, (*PROJECTIONS, "q")), {"momentum": True, "resets": True}),
    "hope-blocks-dot": ((1, 40, 1, 16, 16), hope(16, loss="dot"), {}),
    "hope-few-tokens": ((3, 5, 1, 16, 16), hope(7), {"momentum": True}),
    "hope-plain-descent": ((2, 40, 1, 8, 8), ops.DeepRule(4, adaptive=("v", "rate"), max_rate=0.5), {}),
}


def strided(inputs):
    """The same values, with no tensor contiguous."""
    return pytree.tree_map_only(torch.Tensor, lambda x: torch.stack([x, x], -1)[..., 0], inputs)


@pytest.mark.parametrize("case", SCANS)
def test_scan(case, backend):
    shape, options = SCANS[case]
    inputs = scan_inputs(shape, **options)
    assert_matches_oracle(ops.gated_delta_rule if "beta" in inputs else ops.scan, strided(inputs), backend)


@pytest.mark.parametrize("case", DEEP)
def test_deep_memory(case, backend):
    shape, rule, options = DEEP[case]
    assert_matches_oracle(ops.deep_memory, strided(deep_inputs(shape, rule, **options)), backend)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("extreme", [0.0, -1e4, -torch.inf])
def test_scan_at_extreme_decay(extreme, per_channel, backend):
    inputs = scan_inputs((1, 70, 2, 8, 8), "beta", per_channel)
    inputs["g"][:, 10:30] = extreme
    inputs["g"][:, 40::7] = extreme
    assert_matches_oracle(ops.gated_delta_rule, inputs, backend)


@pytest.mark.parametrize("chunk_size", [4, 8], ids=["by-token", "by-block"])
@pytest.mark.parametrize("gate", ["rate", "decay", "momentum"])
def test_deep_memory_with_saturated_gates(gate, chunk_size, backend):
    inputs = deep_inputs((1, 30, 2, 8, 8), hope(chunk_size), momentum=True)
    inputs[gate][:, ::3], inputs[gate][:, 1::3] = -1e4, 1e4
    assert_matches_oracle(ops.deep_memory, inputs, backend)


@pytest.mark.parametrize("primitive", ["scan", "deep by token", "deep by block"])
def test_padding_may_hold_anything_and_may_fill_a_row(primitive, backend):
    if primitive == "scan":
        function, inputs = ops.gated_delta_rule, scan_inputs((2, 20, 1, 8, 8), "beta", **FLAGS)
    else:
        rule = hope(4 if primitive == "deep by token" else 8)
        function, inputs = ops.deep_memory, deep_inputs((2, 20, 1, 8, 8), rule, momentum=True, **FLAGS)
    inputs["mask"][1], inputs["reset"][1] = False, True
    for x in inputs.values():
        if is_float(x) and x.shape[:2] == (2, 20):
            x[~inputs["mask"]] = torch.nan
    assert_matches_oracle(function, inputs, backend)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("flagged", [{}, FLAGS], ids=["plain", "flags"])
@pytest.mark.parametrize(("length", "taps", "dim"), [(1, 4, 16), (2, 4, 48), (67, 4, 32), (30, 1, 16), (30, 7, 5)])
def test_short_conv(length, taps, dim, flagged, normalise, backend):
    inputs = {
        "x": torch.randn(3, length, 5, dim),
        "weight": torch.randn(taps, 5, dim),
        "state": torch.randn(3, taps - 1, 5, dim),
        "normalise": normalise,
        "bias": None if dim == 32 else torch.randn(5, dim),
        **flags(3, length, **flagged),
    }
    assert_matches_oracle(ops.short_conv, strided(inputs), backend)


@pytest.mark.parametrize("shape", [(1, 16), (3, 67, 48), (5, 7)])
def test_norm_and_gate(shape, backend):
    x, gate = torch.randn(shape), 30 * torch.randn(shape) ** 3
    for optional in (None, gate):
        inputs = {"x": x, "weight": torch.randn(shape[-1]), "gate": optional}
        assert_matches_oracle(ops.rms_norm, strided(inputs), backend, 1e-5)
    assert_matches_oracle(ops.swiglu, strided({"gate": gate, "up": x}), backend, 1e-5)


@pytest.mark.parametrize("vocabulary", [3, 64, 1001])
def test_cross_entropy(vocabulary, backend):
    logits, labels = 20 * torch.randn(3, 21, vocabulary), torch.randint(1, vocabulary, (3, 21))
    logits[..., 0], labels[:, ::4] = -torch.inf, -100
    assert_matches_oracle(ops.cross_entropy, strided({"logits": logits, "labels": labels}), backend, 1e-5)
    expected = losses_and_slope(logits.double(), labels, "torch", may_overwrite=False)
    for found, wanted in zip(losses_and_slope(logits, labels, backend, may_overwrite=True), expected, strict=True):
        torch.testing.assert_close(found.double(), wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("vocabulary", [3, 64, 4999])
def test_softmax_summary(vocabulary, backend):
    logits = 5 * torch.randn(vocabulary, 21).T
    logits[:, 0] = -torch.inf
    softmax = torch.distributions.Categorical(logits=logits.double())
    expected = (logits.double().logsumexp(1), softmax.entropy(), softmax.logits.amax(1), softmax.probs.sum(0))
    for found, wanted in zip(softmax_summary(logits, backend), expected, strict=True):
        torch.testing.assert_close(found.double(), wanted, atol=1e-5, rtol=1e-5)
    logits[3, 1] = torch.nan
    assert softmax_summary(logits, backend).sums.sum().isnan()


@pytest.mark.parametrize(("width", "count"), [(1, 1), (64, 64), (75, 3), (4999, 64)])
def test_top_k(width, count, backend):
    x = torch.randn(width, 5).T
    x[1] = x[1].round()
    x[2] = -torch.inf
    x[3, ::2] = torch.inf
    values, columns = top_k(x, count, backend)
    assert torch.equal(values, x.topk(count).values)
    assert torch.equal(x.gather(1, columns), values)
    assert all(len(row.unique()) == count for row in columns)
    assert top_k(torch.full((1, width), torch.nan), count, backend)[0].isnan().all()
