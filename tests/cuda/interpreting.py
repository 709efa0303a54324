"""The oracle's cases under Triton's interpreter. `test_kernels.py` runs this module in a process of its own.

Triton either interprets or compiles, as it was told when it was imported, and torch imports it at the first chance.
"""

import pytest
import torch
from triton.runtime import interpreter

from nestling import memory, ops
from nestling.errors import RunFailed
from nestling.ops.cuda import deep, self_check
from nestling.testing.checks import assert_close, in_pieces
from tests.ops.cases import assert_matches_oracle, deep_inputs, is_float
from tests.ops.test_oracle import DEEP, FLAGS, PROJECTIONS, hope, strided

CHECK_DEEP = self_check.check_deep
RULES = {"titans": (ops.DeepRule(16, max_rate=0.25), True), "hope": (hope(16), False)}
OPTIONS = {
    "two-clocks-momentum": (
        (1, 22, 1, 12, 20),
        hope(4, ("q", "decay"), projection_chunk_size=12),
        {"momentum": True, **FLAGS},
    ),
    "long-chunks-huber": ((1, 45, 2, 8, 8), ops.DeepRule(20, loss="huber", huber_limit=0.3, read="chunk_start"), FLAGS),
    "dot-plain-targets": ((1, 20, 1, 8, 8), ops.DeepRule(16, adaptive=("v",), loss="dot", max_rate=0.2), {}),
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The oracle is stricter than the back end's own first check, which is left out.

    Triton spends most of its time patching its language anew for each device function. Once a launch will do.
    """
    launch, patched = interpreter.GridExecutor.__call__, set()

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(self_check, "check_deep", lambda *_: None)


@pytest.mark.parametrize("length", [1, 63, 64, 130])
@pytest.mark.parametrize("name", RULES)
def test_oracle(name, length):
    rule, momentum = RULES[name]
    inputs = deep_inputs((2 if length == 1 or name == "titans" else 1, length, 1, 16, 24), rule, momentum, holes=True)
    inputs["mask"][:, [0, length // 3]], inputs["state"].clock[0] = True, 5
    inputs["reset"] = torch.zeros_like(inputs["mask"])
    inputs["reset"][-1, length // 3] = True
    assert_matches_oracle(ops.deep_memory, strided(inputs), "cuda")


@pytest.mark.parametrize("case", OPTIONS)
def test_options(case):
    shape, rule, options = OPTIONS[case]
    assert_matches_oracle(ops.deep_memory, deep_inputs(shape, rule, **options), "cuda")


def test_saturated_gates_and_padding_that_holds_anything():
    inputs = deep_inputs((2, 14, 1, 8, 8), hope(16, ("k",)), momentum=True, holes=True)
    for offset, gate in enumerate(("rate", "decay", "momentum")):
        inputs[gate][:, offset::5], inputs[gate][:, offset + 1 :: 5] = -1e4, 1e4
    inputs["mask"][1] = False
    for x in inputs.values():
        if is_float(x) and x.shape[:2] == (2, 14):
            x[~inputs["mask"]] = torch.nan
    assert_matches_oracle(ops.deep_memory, inputs, "cuda")


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "options"), [("titans", {}), ("hope", {"adaptive": PROJECTIONS[:1], "projection_chunk_size": 4})]
)
def test_decoding_equals_the_token_loop(name, options, monkeypatch):
    ours, oracle = (memory.create(name, 16, 2, chunk_size=2, backend=x, **options) for x in ("cuda", "reference"))
    oracle.load_state_dict(ours.state_dict())
    x, mask, reset = torch.randn(2, 6, 16), torch.ones(2, 6, dtype=torch.bool), torch.zeros(2, 6, dtype=torch.bool)
    mask[0, 1], reset[0, 1], reset[1, 3] = False, True, True
    monkeypatch.setattr(deep, "forward_kernel", None)
    (y, state), (expected, expected_state) = in_pieces(ours, x, [1] * 6, mask, reset), oracle(x, None, mask, reset)
    assert_close(y[mask], expected[mask])
    assert_close(state, expected_state)


def test_bfloat16_inputs_keep_a_float32_state():
    inputs = deep_inputs((1, 9, 1, 16, 16), ops.DeepRule(), momentum=True)
    half = inputs | {name: inputs[name].bfloat16() for name in "qkv"}
    out, _, state = ops.deep_memory(**half, backend="cuda")
    assert (out.dtype, state.change.dtype) == (torch.bfloat16, torch.float32)
    assert_close(out, ops.deep_memory(**inputs, backend="reference")[0], 2e-2)


def test_first_use_is_checked_once_even_under_checkpointing_and_a_wrong_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(self_check, "check_deep", CHECK_DEEP)
    monkeypatch.setattr(self_check, "LENGTH", 5)
    layer, right = memory.create("ttt", 8, 1, backend="cuda"), deep.cuda_deep
    monkeypatch.setattr(deep, "cuda_deep", lambda tokens, *rest: right(tokens._replace(q=2 * tokens.q), *rest))
    with torch.inference_mode(), pytest.raises(RunFailed, match="differs from torch's"):
        layer(torch.randn(1, 3, 8))
    monkeypatch.setattr(deep, "cuda_deep", right)
    torch.utils.checkpoint.checkpoint(layer, torch.randn(1, 3, 8), use_reentrant=False)[0].sum().backward()
    monkeypatch.setattr(self_check, "_results", None)
    assert layer(torch.randn(1, 3, 8))[0].isfinite().all()


@pytest.mark.kernels
@pytest.mark.parametrize("case", [case for case, (shape, *_) in DEEP.items() if shape[3] <= 64])
def test_every_case_of_the_other_back_ends(case):
    (batch, length, *sizes), rule, options = DEEP[case]
    shape = min(batch, 2), min(length, 8 * rule.chunk_size, 150), *sizes
    assert_matches_oracle(ops.deep_memory, strided(deep_inputs(shape, rule, **options)), "cuda")
