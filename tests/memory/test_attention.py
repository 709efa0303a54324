"""What the contract suite does not see of attention: its definition, its window, far positions and its cost."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from nestling import memory
from nestling.errors import InputError
from nestling.testing import relative_error

NAMES = ["attention", "window_attention"]


def build(name, dim=16, heads=2, **options):
    torch.manual_seed(0)
    return memory.create(name, dim, heads, **options)


@pytest.fixture
def sdpa_calls(monkeypatch):
    """The keyword arguments of every call to PyTorch's attention."""
    calls = []
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or attend(*a, **k))
    return calls


def test_equals_llama_attention_with_copied_weights():
    layer = build("attention", dim=32)
    config = LlamaConfig(hidden_size=32, num_attention_heads=2, attn_implementation="sdpa")
    llama = LlamaAttention(config, layer_idx=0)
    weights = [*layer.qkv.weight.chunk(3), layer.out.weight]
    llama.load_state_dict({f"{name}_proj.weight": weight for name, weight in zip("qkvo", weights, strict=True)})
    x = torch.randn(2, 40, 32)
    expected = llama(x, LlamaRotaryEmbedding(config)(x, torch.arange(40)[None]), attention_mask=None)[0]
    assert relative_error(layer(x)[0], expected) < 1e-5


@pytest.mark.parametrize("window", [1, 2, 7])
def test_window_holds_the_last_real_tokens_and_the_token_itself(window):
    layer = build("window_attention", window=window)
    x = torch.randn(1, 30, 16, requires_grad=True)
    mask = torch.arange(30)[None] % 3 != 1
    (gradient,) = torch.autograd.grad(layer(x, mask=mask)[0][0, -1].sum(), x)
    assert gradient[0].any(-1).nonzero().flatten().tolist() == mask[0].nonzero().flatten().tolist()[-window:]


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_window_on_its_native_kernel_equals_the_token_loop(is_padded, sdpa_calls):
    x = torch.randn(2, 45, 32, requires_grad=True)
    mask = torch.rand(2, 45) < (0.7 if is_padded else 1)
    results = []
    for backend in ("native", "reference"):
        layer = build("window_attention", dim=32, window=9, backend=backend)
        first, state = layer(x[:, :5], None, mask[:, :5] if is_padded else None)
        second, _ = layer(x[:, 5:], state, mask[:, 5:] if is_padded else None)
        y = torch.cat([first, second], 1)[mask]
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    assert not sdpa_calls
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "window"), [("attention", None), *(("window_attention", w) for w in (1, 40, 300))])
@pytest.mark.parametrize("ragged", [False, True])
def test_calls_of_several_query_blocks_equal_the_token_loop(name, window, ragged):
    layer = build(name, window=window)
    oracle = build(name, window=window, backend="reference")
    x = torch.randn(1, 830, 16, requires_grad=True)
    mask, reset = (torch.rand(1, 830) < 0.9, torch.arange(830)[None] == 700) if ragged else (None, None)
    first, state = layer(x[:, :530], None, *(None if flags is None else flags[:, :530] for flags in (mask, reset)))
    second, state = layer(x[:, 530:], state, *(None if flags is None else flags[:, 530:] for flags in (mask, reset)))
    expected, expected_state = oracle(x, None, mask, reset)
    y = torch.cat([first, second], 1)
    real = mask if ragged else slice(None)
    assert relative_error(y[real], expected[real]) < 1e-5
    assert max(relative_error(state[key], expected_state[key]) for key in state) < 1e-5
    gradients = [torch.autograd.grad(output[real].square().sum(), x)[0] for output in (y, expected)]
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("position", [10**6, 2**32 - 10, 10**12])
def test_far_positions_are_as_accurate_as_the_first(position):
    layer = build("window_attention", window=8)
    x = 3 * torch.randn(1, 40, 16)
    far = layer.initial_state(1)
    far["length"] += position
    assert relative_error(layer(x, far)[0][:, 8:], layer(x)[0][:, 8:]) < 1e-5


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("head_dim", [1, 3, 5])
def test_odd_head_sizes(name, head_dim):
    layer, oracle = (build(name, 2 * head_dim, window=4, backend=backend) for backend in ("auto", "reference"))
    x = torch.randn(2, 9, 2 * head_dim)
    assert relative_error(layer(x)[0], oracle(x)[0]) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_whole_documents_take_the_causal_kernel_with_no_mask(name, sdpa_calls):
    layer = build(name)
    x = torch.randn(2, 300, 16)
    first = (torch.arange(300) == 0).expand(2, -1)
    _, state = layer(x)
    layer(x, reset=first)
    layer(x, state, reset=first)
    layer(x, mask=torch.rand(2, 300) < 0.8)
    assert sdpa_calls == [{"is_causal": True}] * 4


class CountElements(TorchDispatchMode):
    """Adds up the sizes of all new tensors: a measure of time and memory that needs no clock."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.total += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_window_costs_grow_linearly_in_both_passes():
    layer = build("window_attention", window=16)
    totals = []
    for length in (1024, 8192):
        with CountElements() as counter:
            layer(torch.randn(1, length, 16))[0].sum().backward()
        totals.append(counter.total)
    assert totals[1] < 8.2 * totals[0]


def test_full_attention_keeps_only_the_longest_current_document():
    reset = torch.arange(20) == torch.tensor([[15], [12]])
    _, state = build("attention")(torch.randn(2, 20, 16), reset=reset)
    assert state["length"].tolist() == [5, 8]
    assert state["keys"].shape[2] == 8


@pytest.mark.parametrize(("options", "message"), [({"window": 0}, "window"), ({"backend": "fast"}, "'fast'")])
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        build("window_attention", **options)
