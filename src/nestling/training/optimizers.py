"""The outer optimisers, and which parameters each takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from nestling import ops
from nestling.memory import Memory

_BETAS = (0.9, 0.95)


def sort_parameters(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Put each trainable parameter in one group: "hidden" matrices, "embedding" tables, or "other".

    The last has norms, gates, filters and per-head initial weights, for which zero is no neutral value to decay to.
    """
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    if isinstance(model, PreTrainedModel) and (head := model.get_output_embeddings()) is not None:
        tables.append(head.weight)
    kinds = {id(gate): "other" for module in model.modules() if isinstance(module, Memory) for gate in _gates(module)}
    kinds |= {id(table): "embedding" for table in tables}
    groups: dict[str, list[nn.Parameter]] = {"hidden": [], "embedding": [], "other": []}
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups[kinds.get(id(parameter), "hidden" if parameter.ndim == 2 else "other")].append(parameter)
    return groups


def create_optimizers(model: nn.Module, name: str, lr: float, weight_decay: float) -> list[Optimizer]:
    """AdamW for every parameter, or Muon for the hidden matrices and AdamW for the rest."""
    groups = sort_parameters(model)
    optimizers: list[Optimizer] = []
    if name == "muon" and (hidden := groups.pop("hidden")):
        muon = torch.optim.Muon if ops.fast_bfloat16(hidden[0].device) else Float32Muon
        optimizers.append(muon(hidden, lr, weight_decay, adjust_lr_fn="match_rms_adamw"))  # so one rate suits both
    rest = [
        {"params": parameters, "weight_decay": 0.0 if kind == "other" else weight_decay}
        for kind, parameters in groups.items()
        if parameters
    ]
    if rest:
        optimizers.append(torch.optim.AdamW(rest, lr, _BETAS, fused=True))
    return optimizers


def _gates(layer: Memory) -> list[nn.Parameter]:
    """A layer's matrices that hold a few numbers for each head, rather than a map between features."""
    return [weight for weight in layer.parameters() if weight.ndim == 2 and min(weight.shape) < layer.dim]


class Float32Muon(torch.optim.Muon):
    """Muon without its cast to bfloat16, which makes it over 20 times slower on a CPU that emulates that type."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with _SkipBfloat16Casts():
            return super().step(closure)


class _SkipBfloat16Casts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 else func(*args, **kwargs or {})
