"""Each member of the family against its published equation, written out apart from the primitives."""

import pytest
import torch
import torch.nn.functional as F
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from nestling import memory, ops
from nestling.errors import InputError
from nestling.ops import deep_rule
from nestling.testing import Case, relative_error

DIM = 32
HEADS = 2
SIZE = 16
EYE = torch.eye(SIZE, dtype=torch.float64)


def build(name, **options):
    return Case(name, "auto", options=options).build().double()


def noise(length):
    return torch.randn(1, length, DIM, dtype=torch.float64)


@pytest.mark.parametrize("backend", ["reference", "torch", "native"])
def test_mamba2_is_the_layer_of_transformers(backend):
    sizes = {"num_heads": HEADS, "head_dim": DIM, "state_size": 24, "n_groups": 1, "chunk_size": 32}
    theirs = Mamba2Mixer(Mamba2Config(hidden_size=DIM, layer_norm_epsilon=ops.NORM_EPS, **sizes), 0)
    with torch.no_grad():
        for weight in (theirs.D, theirs.norm.weight, theirs.dt_bias):
            weight.uniform_(-2, 2)
    ours = memory.create("mamba2", DIM, HEADS, state_size=24, backend=backend)
    ours.load_state_dict(
        {
            "project.weight": theirs.in_proj.weight,
            "taps": theirs.conv1d.weight.permute(2, 1, 0),
            "tap_bias": theirs.conv1d.bias[None],
            "step_bias": theirs.dt_bias,
            "log_decay_scale": theirs.A_log,
            "skip": theirs.D,
            "norm.weight": theirs.norm.weight,
            "out.weight": theirs.out_proj.weight,
        }
    )
    x = torch.randn(2, 75, DIM, requires_grad=True)
    cotangent = torch.randn(2, 75, DIM)
    actual = ours(x)[0]
    expected = theirs(x)
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y, x, cotangent)[0] for y in (actual, expected))) < 1e-4


# M [V,K] from column vectors k and v, as the papers write them.
RULES = {
    "hebbian": ({}, lambda m, k, v, alpha, eta, b: alpha * m + eta * v @ k.T),
    "delta": ({"max_rate": 2}, lambda m, k, v, alpha, eta, b: m @ (EYE - 2 * eta * k @ k.T) + 2 * eta * v @ k.T),
    "gated_delta": (
        {"printed": True},
        lambda m, k, v, alpha, eta, b: m @ (alpha * EYE - eta * k @ k.T) + eta * v @ k.T,
    ),
    "oja": ({}, lambda m, k, v, alpha, eta, b: alpha * m + eta * v @ (k - m.T @ v).T),
    "comba": ({}, lambda m, k, v, alpha, eta, b: m @ (alpha * EYE - b * eta * k @ k.T) + eta * v @ k.T),
}


@pytest.mark.parametrize("name", RULES)
@torch.no_grad()
def test_a_linear_rule_is_its_equation(name):
    options, rule = RULES[name]
    x = noise(9)
    layer = build(name, **options)
    q, k, v = F.normalize(torch.randn(3, 1, 9, HEADS, SIZE, dtype=x.dtype), dim=-1)
    alpha = layer.gates(x)[0].exp() if name != "delta" else x
    eta = layer.rate(x).sigmoid()
    b, d = (layer.feedback_logit[1].sigmoid(), layer.correction[1] / SIZE**0.5) if name == "comba" else (0, 0)
    matrix = 0 * EYE
    reading = layer.rule(x, q, k, v)[0]
    for t in range(9):
        matrix = rule(matrix, k[0, t, 1, :, None], v[0, t, 1, :, None], alpha[0, t, 1], eta[0, t, 1], b)
        assert relative_error(reading[0, t, 1], matrix @ (q[0, t, 1] - d * k[0, t, 1])) < 1e-12


@torch.no_grad()
def test_retnet_is_its_parallel_form():
    layer = build("retnet")
    x = noise(12)
    time = torch.arange(12.0, dtype=torch.float64)
    q, k, v = layer.qkv(x)[0].view(12, 3, HEADS, SIZE).permute(1, 2, 0, 3)
    turn = torch.exp(1j * time[:, None] * 10_000 ** -(time[:8] / 8))
    q, k = (torch.complex(*part.chunk(2, -1)) * turn for part in (q, k))
    decay = (torch.tensor([31 / 32, 63 / 64])[:, None, None] ** (time[:, None] - time)).tril()
    reading = ((q @ k.mH).real / SIZE**0.5 * decay) @ v
    assert relative_error(layer(x)[0], layer.output(reading.transpose(0, 1)[None], x)) < 1e-6


@torch.no_grad()
def test_rwkv7_is_its_recurrence():
    layer = build("rwkv7")
    x = noise(7)[0]
    r, k, v, w, a, g = (
        part(x.lerp(F.pad(x, (0, 0, 1, -1)), share))
        for part, share in zip(
            (layer.q, layer.k, layer.v, layer.decay, layer.rate, layer.gate), layer.shift, strict=True
        )
    )
    w0, a0, k_k, k_a, r_k = layer.channels
    w = torch.exp(-0.6065306597126334 * (w + w0).sigmoid())
    a = (a + a0).sigmoid()
    kappa = F.normalize((k * k_k).view(7, HEADS, SIZE), dim=2)
    k = k * (1 + (a - 1) * k_a)
    r, k, v, w, a = (part.view(7, HEADS, SIZE) for part in (r, k, v, w, a))
    state = torch.zeros(HEADS, SIZE, SIZE, dtype=x.dtype)
    outputs = []
    for t in range(7):
        transition = w[t].diag_embed() - kappa[t, :, :, None] * (a[t] * kappa[t])[:, None]
        state = state @ transition + v[t, :, :, None] * k[t, :, None]
        outputs.append((state @ r[t, :, :, None]).flatten())
    bonus = ((r * k * r_k.view(HEADS, SIZE)).sum(2, keepdim=True) * v).flatten(1)
    assert relative_error(layer(x[None])[0][0], layer.out((layer.norm(torch.stack(outputs)) + bonus) * g)) < 1e-5


LOSSES = {
    "l2": lambda output, target: F.mse_loss(output, target, reduction="sum") / 2,
    "dot": lambda output, target: -(output * target).sum(),
    "huber": lambda output, target: F.huber_loss(output, target, reduction="sum", delta=0.1),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_inner_gradient_is_that_of_the_named_loss(loss):
    w_in = (0.3 * torch.randn(1, 1, 1, 6, 6, dtype=torch.float64)).requires_grad_()
    w_out = torch.randn(1, 1, 1, 6, 6)
    w_out = w_out.double().requires_grad_()
    k, v = 0.2 * torch.randn(2, 1, 1, 5, 6, dtype=torch.float64)
    inputs, errors, _ = deep_rule.gradients(k, v, (w_in, w_out), ops.DeepRule(loss=loss, printed=("unclipped",)))
    expected = torch.autograd.grad(LOSSES[loss](deep_rule.mlp(k, w_in[0], w_out[0]), v), (w_in, w_out))
    for z, error, gradient in zip(inputs, errors, expected, strict=True):
        assert relative_error(z.mT @ error, gradient) < 1e-12


@pytest.mark.parametrize("chunk_size", [1, 4])
@torch.no_grad()
def test_omega_steps_on_the_last_pairs_together(chunk_size):
    layer = build("omega", context=3, chunk_size=chunk_size)
    x = noise(10)
    inputs, _ = layer.inputs(x, layer.initial_state(1), None, None)
    q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
    rates = layer.rule.max_rate * layer.rate(x).sigmoid().view(10, 3, HEADS)
    alpha = layer.decay(x).sigmoid()[0]
    change = layer.initial_state(1)["change"]
    readings = []
    for t in range(10):
        if t % chunk_size == 0:
            anchor = deep_rule.changed(layer.weights, change)
        change = alpha[t, :, None, None] * change
        for i in range(max(0, t - 2), t + 1):
            pairs = zip(*deep_rule.gradients(k[:, :, i, None], v[:, :, i, None], anchor, layer.rule)[:2], strict=True)
            change = change - rates[t, i - t + 2, :, None, None] * deep_rule.pack([z.mT @ error for z, error in pairs])
        readings.append(layer.recall(q[:, :, t, None], change))
    assert relative_error(layer(x)[0], layer.output(torch.cat(readings, 2).transpose(1, 2), x)) < 1e-12


@pytest.mark.parametrize(("name", "options"), [("ttt", {}), ("titans", {"decay": False}), ("hope", {"decay": False})])
@torch.no_grad()
def test_without_decay_nothing_is_forgotten(name, options):
    layer = build(name, **options)
    state = layer(noise(5))[1]
    if "velocity" in state:
        state["velocity"].zero_()
    layer.rate.bias.fill_(-1e4)
    assert relative_error(layer(noise(40), state)[1]["change"], state["change"]) < 1e-14


@torch.no_grad()
def test_printed_decay_erases_the_trained_weights():
    layer = build("hope", printed=["whole_weights"], adaptive=["k"])
    for weight, value in ((layer.rate.bias, -1e4), (layer.decay.bias, 0), (layer.decay.weight, 0)):
        weight.fill_(value)
    w_in, _ = deep_rule.changed(layer.weights, layer(noise(3))[1]["change"])
    assert relative_error(w_in[0], layer.w_in / 8) < 1e-12
    assert not layer.stable


@torch.no_grad()
def test_mac_attends_to_what_the_memory_held_before_the_segment():
    layer = build("mac", window=5, chunk_size=2)
    x = noise(13)
    state = layer.memory.initial_state(1)
    outputs = []
    for segment in x.split(5, 1):
        recalled = layer._recall(segment, state["change"])
        attended = []
        for t in range(1, segment.shape[1] + 1):  # Token t sees the first t recollections and tokens, and no more.
            visible = torch.stack([recalled[:, :t], segment[:, :t]], 2).flatten(1, 2)
            attended.append(layer.attention_norm(layer.attention(visible)[0][:, -1:]))
        reading, state = layer.memory(torch.cat(attended, 1), state)
        outputs.append(layer._gated(torch.cat(attended, 1), reading))
    assert relative_error(layer(x)[0], torch.cat(outputs, 1)) < 1e-12


@pytest.mark.parametrize("name", ["mac", "mag", "mal"])
def test_persistent_tokens_stay_in_view_far_past_the_window(name):
    layer = build(name, window=3)
    layer.memory.requires_grad_(False)
    x = noise(30)
    state = layer(x[:, :29])[1].detach()
    (gradient,) = torch.autograd.grad(layer(x[:, 29:], state)[0].sum(), layer.attention.persistent)
    assert gradient.any(1).all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hope", {"decay": False, "adaptive": ["decay"]}, "decay=False cannot go with"),
        ("hope", {"printed": ["unclipped"], "backend": "native"}, "cannot go with the native"),
        ("hope", {"printed": ["undamped"]}, "needs momentum"),
        ("titans", {"printed": ["dot_sign"]}, "needs loss='dot'"),
        ("titans", {"printed": "unclipped"}, "printed takes each of"),
        ("ttt", {"loss": "l1"}, "unknown loss"),
        ("delta", {"max_rate": 3}, "at most 2"),
        ("omega", {"context": 0}, "context"),
        ("mag", {"persistent": -1}, "persistent"),
        ("mac", {"erase": True}, "no option 'erase'"),
    ],
)
def test_options_that_cannot_work_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        memory.create(name, DIM, HEADS, **options)


@pytest.mark.parametrize(
    "name", ["hebbian", "gated_delta", "oja", "comba", "retnet", "mamba2", "rwkv7", "titans", "hope"]
)
def test_a_new_memory_passes_gradient_across_a_long_gap(name):
    """A decay that starts at a half leaves none, and that is what walls the lab's haystack."""

    def reach(layer):
        x = torch.randn(2, 256, 32, requires_grad=True)
        layer(x)[0][:, -1].square().sum().backward()
        return x.grad[:, 8:24].norm() / x.grad[:, -24:-8].norm()

    layer = memory.create(name, 32, 2)
    assert reach(layer) > 1e-5
    assert not layer.start_decay(0.5) or reach(layer) < 1e-12


def test_a_new_hope_passes_a_steady_gradient_along_thousands_of_tokens():
    """With stronger first writes, the projections' memories amplify small differences without bound."""

    def gradient_norm(length, **options):
        torch.manual_seed(0)
        layer = memory.create("hope", 32, 2, **options)
        words = torch.randn(50, 32)
        x = words[torch.randint(50, (1, length))]
        (layer(x)[0] * torch.randn_like(x)).mean().backward()
        return torch.nn.utils.get_total_norm([weight.grad for weight in layer.parameters()])

    assert gradient_norm(8192) < gradient_norm(256)
    assert not gradient_norm(8192, start_rates=(0.9, 0.9)) < 1000 * gradient_norm(256)


@pytest.mark.parametrize("rates", [0.5, (0.5,), (0.5, 1), (0, 0.5), "ab"])
def test_hope_refuses_start_rates_that_are_not_two_shares(rates):
    with pytest.raises(InputError, match="start_rates"):
        memory.create("hope", 8, 2, start_rates=rates)
