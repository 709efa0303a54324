"""A checkpoint is one safetensors file with JSON in its header, so it is replaced whole or not at all."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from nestling.errors import InputError
from nestling.files import atomic_write

VERSION = 1


def save_checkpoint(
    path: Path, model: nn.Module, optimizers: Sequence[Optimizer], job: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    """Write the trainable weights, their optimiser state, the job's tensors and `header`."""
    tensors = {f"job/{name}": tensor for name, tensor in job.items()}
    for name, parameter in _trainable(model).items():
        tensors[f"model/{name}"] = parameter
        for optimizer in optimizers:
            tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    # Copies, because safetensors refuses views and tensors that share storage.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    try:
        with atomic_write(path) as temporary:
            save_file(copies, temporary, {"nestling_checkpoint": json.dumps({"version": VERSION, **header})})
    except SafetensorError as error:  # which is how it reports a full disk
        raise OSError(f"cannot write {path}: {error}") from error


def load_checkpoint(
    path: Path, model: nn.Module, optimizers: Sequence[Optimizer]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Restore the model and the optimisers in place. Returns the job's tensors and the header."""
    tensors, header = _read(path)
    parameters = _trainable(model)
    weights = section(tensors, "model")
    if {name: weight.shape for name, weight in weights.items()} != {name: p.shape for name, p in parameters.items()}:
        raise InputError(f"{path} is the checkpoint of another model")
    owners = {p: optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    for key, value in section(tensors, "optimizer").items():
        name, slot = key.rsplit("/", 1)
        parameter = parameters[name]
        owners[parameter].state[parameter][slot] = value.to(parameter.device, copy=True)
    return {name: tensor.clone() for name, tensor in section(tensors, "job").items()}, header


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors named `prefix/...`, by the rest of their names."""
    return {name.removeprefix(f"{prefix}/"): value for name, value in tensors.items() if name.startswith(f"{prefix}/")}


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["nestling_checkpoint"])
            if header["version"] != VERSION:
                raise InputError(f"{path} has checkpoint version {header['version']}; this Nestling reads {VERSION}")
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118 (not iterable)
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged or is no checkpoint; remove it to train from the first step") from None


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
