"""One pretrained layer, run with a window on its attention and the levels' taps on its MLP."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nestling import ops
from nestling.memory import State
from nestling.models.graft.config import GraftConfig
from nestling.models.graft.gating import GatePath
from nestling.models.graft.window import Reach, WindowPass
from nestling.models.levels import Tap


def layer_reach(layer: Any, config: GraftConfig) -> Reach:
    """The graft's reach, unless the layer was pretrained with a shorter window of its own."""
    attention = layer.self_attn
    own = attention.config.sliding_window if attention.config.model_type == "mistral" else None
    own = getattr(attention, "sliding_window", own)
    if own and (config.window is None or own < config.window + config.sinks):
        return Reach(min(own, config.window or own), 0)
    return Reach(config.window, config.sinks if config.window else 0)


def run_layer(
    layer: Any,
    config: GraftConfig,
    path: GatePath | None,
    x: Tensor,
    state: State,
    window: WindowPass,
    taps: Mapping[str, Tap],
) -> tuple[Tensor, State]:
    """The families differ only in biases, and in Qwen3's norms on queries and keys."""
    y, state = _attention(layer.self_attn, config, path, layer.input_layernorm(x), state, window)
    x = x + y
    return x + _mlp(layer.mlp, config, layer.post_attention_layernorm(x), taps), state


def _attention(
    module: Any, config: GraftConfig, path: GatePath | None, x: Tensor, state: State, window: WindowPass
) -> tuple[Tensor, State]:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    q, k, v = (_project(matrix, config, x).unflatten(2, (-1, module.head_dim)) for matrix in projections)
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    y, state = window.attend(q, k, v, module.scaling, state)
    if path:
        y, state["matrix"] = path(x, (q, k, v), y, state["matrix"], window.count, config.backend)
    return _project(module.o_proj, config, y), state


def _mlp(module: Any, config: GraftConfig, x: Tensor, taps: Mapping[str, Tap]) -> Tensor:
    def project(name: str, x: Tensor) -> Tensor:
        matrix = getattr(module, f"{name}_proj")
        return taps[name].through(matrix, x) if name in taps else _project(matrix, config, x)

    gate, up = project("gate", x), project("up", x)
    if module.config.hidden_act == "silu":
        return project("down", ops.swiglu(gate, up, backend=config.backend))
    return project("down", module.act_fn(gate) * up)


def _project(matrix: Any, config: GraftConfig, x: Tensor) -> Tensor:
    if not isinstance(matrix, nn.Linear):  # LoRA, which a control that shares this backbone goes without
        return matrix(x) if config.lora_rank else matrix.get_base_layer()(x)
    return ops.linear(x, matrix.weight) if matrix.bias is None else F.linear(x, matrix.weight, matrix.bias)
