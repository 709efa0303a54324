"""What we assume of fla-core, checked against its signatures, and with its plain references in its kernels' place."""

import inspect
import logging
from itertools import pairwise

import pytest
import torch

from nestling import memory, ops
from nestling.errors import InputError, RunFailed
from nestling.ops.cuda import linear, self_check, support
from nestling.ops.cuda.tuning import untuned
from tests.ops.cases import assert_matches_oracle, deep_inputs, scan_inputs
from tests.ops.test_oracle import SCANS, strided

pytestmark = [
    pytest.mark.filterwarnings("ignore:Triton is not supported"),
    pytest.mark.skipif(not support.is_installed(), reason="needs the cuda extra"),
]


def reference(rule, q, k, v, scale, initial_state, **gates):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence
    from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    if rule != "dplr_delta_rule":
        run = naive_recurrent_gated_delta_rule if rule == "gated_delta_rule" else naive_recurrent_simple_gla
        return run(q, k, v, **gates, scale=scale, initial_state=initial_state, output_final_state=True)
    # This one has heads first, and always scales q.
    inputs = q * scale * q.shape[3] ** 0.5, k, v, gates["a"], gates["b"], gates["gk"]
    out, state = dplr_recurrence(*(x.transpose(1, 2) for x in inputs), initial_state)
    return out.transpose(1, 2), state


@pytest.fixture
def calls(monkeypatch):
    real, made = linear.kernel, []

    def kernel(form, rule):
        def run(output_final_state, cu_seqlens=None, **given):
            assert {*given, "output_final_state", "cu_seqlens"} <= inspect.signature(real(form, rule)).parameters.keys()
            assert output_final_state and given["initial_state"].dtype == torch.float32
            assert len({given[name].dtype for name in "qkvab" if name in given}) == 1
            made.append((form, rule, given["q"].dtype))
            if cu_seqlens is None:
                return reference(rule, **given)
            scale, states = given.pop("scale"), given.pop("initial_state")
            assert len(given["q"]) == 1 and len(states) == len(cu_seqlens) - 1
            parts = [
                reference(
                    rule, **{name: x[:, low:high] for name, x in given.items()}, scale=scale, initial_state=state[None]
                )
                for (low, high), state in zip(pairwise(cu_seqlens.tolist()), states, strict=True)
            ]
            return torch.cat([out for out, _ in parts], 1), torch.cat([state for _, state in parts])

        return run

    monkeypatch.setattr(linear, "kernel", kernel)
    monkeypatch.setattr(support, "obstacle", lambda device, dtype: None)
    monkeypatch.setattr(self_check, "_passed", set())
    return made


@pytest.mark.parametrize("case", SCANS)
def test_scan_equals_the_token_loop(case, calls):
    shape, options = SCANS[case]
    inputs = scan_inputs(shape, **options)
    inputs["g"][:, 3::11] = -torch.inf
    assert_matches_oracle(ops.gated_delta_rule if "beta" in inputs else ops.scan, strided(inputs), "cuda")
    assert bool(calls) != bool(options.get("transposed"))


@pytest.mark.parametrize(
    ("name", "rule"), [("gated_delta", "gated_delta_rule"), ("mamba2", "simple_gla"), ("rwkv7", "dplr_delta_rule")]
)
def test_each_layer_finds_its_kernel_and_decodes_in_bfloat16(name, rule, calls):
    layer = memory.create(name, 32, 2, backend="cuda")
    with torch.autocast("cpu", torch.bfloat16):
        state = layer(torch.randn(2, 9, 32))[1]
        with torch.no_grad():
            state = layer(torch.randn(2, 1, 32), state)[1]
    assert calls[-2:] == [("chunk", rule, torch.bfloat16), ("fused_recurrent", rule, torch.bfloat16)]
    assert state["matrix"].dtype == torch.float32


def test_a_kernel_that_scales_its_queries_is_refused_at_first_use(calls, monkeypatch):
    right = linear.kernel
    monkeypatch.setattr(linear, "kernel", lambda *names: lambda **given: right(*names)(**given | {"scale": 0.25}))
    with pytest.raises(RunFailed, match="scan differs"):
        ops.gated_delta_rule(**scan_inputs((1, 4, 1, 16, 16), "beta"), backend="cuda")


def test_gradients_are_checked_at_the_first_use_that_takes_them(calls, monkeypatch):
    right = linear.kernel

    def wrong_gradient(*names):
        return lambda **given: right(*names)(**given | {"q": 2 * given["q"] - given["q"].detach()})

    monkeypatch.setattr(linear, "kernel", wrong_gradient)
    inputs = scan_inputs((1, 4, 1, 16, 16), "beta")
    with torch.no_grad():
        ops.gated_delta_rule(**inputs, backend="cuda")
    with pytest.raises(RunFailed, match="scan differs"):
        ops.gated_delta_rule(**inputs, backend="cuda")


def test_cuda_names_what_it_cannot_run():
    assert ops.resolve_backend("cuda", "cuda", torch.float32) == "cuda"
    for device, dtype, named in (("cpu", torch.float32, "needs a CUDA GPU"), ("cuda", torch.float64, "float64")):
        with pytest.raises(InputError, match=named):
            ops.resolve_backend("cuda", device, dtype)


@pytest.mark.parametrize(
    ("capability", "is_deep", "expected"), [((9, 0), True, "cuda"), ((9, 0), False, "torch"), ((8, 6), True, "torch")]
)
def test_auto_chooses_the_deep_kernels_alone_and_only_on_proven_gpus(capability, is_deep, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert ops.resolve_backend("auto", "cuda", torch.float32, is_deep) == expected


def test_auto_names_the_extra_that_a_proven_gpu_lacks(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(support, "is_installed", lambda: False)
    assert ops.resolve_backend("auto", "cuda", torch.float32, is_deep=True) == "torch"
    assert "nestling[cuda]" in caplog.text


def test_a_check_tries_one_configuration_and_leaves_the_search_as_it_was():
    import triton

    from nestling.ops.cuda import tiles

    configs = [triton.Config({}, num_warps=warps, num_stages=stages) for warps in (2, 4) for stages in (3, 2)]
    tuner = triton.autotune(configs, key=[])(tiles.row_dot)
    with untuned():
        assert tuner.prune_configs({}) == [configs[3]]
    assert tuner.prune_configs({}) == configs


def test_keys_beyond_the_kernels_are_refused(monkeypatch):
    monkeypatch.setattr("nestling.ops.linear_memory.resolve_backend", lambda *_: "cuda")
    with pytest.raises(InputError, match="up to"):
        ops.scan(**scan_inputs((1, 3, 1, 300, 4)), backend="cuda")


def test_a_size_without_kernels_falls_back_once_under_auto_and_raises_under_cuda(monkeypatch, caplog):
    monkeypatch.setattr("nestling.ops.deep.resolve_backend", lambda *_, **__: "cuda")
    inputs = deep_inputs((1, 3, 1, 80, 80), ops.DeepRule())
    with caplog.at_level(logging.WARNING):
        first, second = (ops.deep_memory(**inputs)[0] for _ in range(2))
    assert torch.equal(first, second) and caplog.text.count("slower torch back end") == 1
    with pytest.raises(InputError, match="up to"):
        ops.deep_memory(**inputs, backend="cuda")
