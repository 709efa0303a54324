"""Opening any model, and telling one model from another."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerBase

from nestling import ops
from nestling.data import load_tokenizer
from nestling.errors import InputError
from nestling.models.config import NestlingConfig
from nestling.models.graft import GraftConfig, GraftForCausalLM, graft
from nestling.models.graft.backbone import digest, read_config
from nestling.models.model import NestlingForCausalLM
from nestling.models.streaming import StreamingModel

_LEEWAY = 4  # parameters for each stored byte. A smaller mismatch is named by its first weight.


@torch.inference_mode(False)  # The levels take gradients through the weights, even then.
def load(folder: str | Path, **settings: Any) -> StreamingModel:
    """The model in a folder or on the hub, ready to read. Only JSON and safetensors are opened, and no code is run.

    A plain pretrained model gets an untrained graft. `settings` are those of `graft`, and also change a saved one.
    """
    saved = read_config(folder)
    if saved.get("model_type") == GraftConfig.model_type:
        return GraftForCausalLM.from_folder(Path(folder), GraftConfig.from_saved(saved, folder)).variant(**settings)
    if saved.get("model_type") != NestlingConfig.model_type:
        return graft(folder, **GraftConfig.checked_settings({"memory": None} | settings))
    if settings:
        raise InputError(f"{folder} was trained from scratch, so it takes no graft setting such as {min(settings)!r}")
    return _load_trained(Path(folder), NestlingConfig.from_saved(saved, folder))


@torch.inference_mode(False)
def place(model: StreamingModel, device: str | torch.device = "auto", backend: str | None = None) -> StreamingModel:
    """Move a loaded model to a device, which by default is a CUDA GPU if there is one; and choose its back end."""
    device = ops.choose_device(device)
    if backend is not None and backend != model.config.backend:
        ops.resolve_backend(backend, device, torch.float32)
        if isinstance(model, GraftForCausalLM):
            model = model.variant(backend=backend)
        else:
            config, weights = copy.deepcopy(model.config), model.state_dict()
            config.backend = backend
            model = NestlingForCausalLM(config).train(model.training)
            model.load_state_dict(weights)
    return model.to(device)


def is_pretrained(folder: str | Path) -> bool:
    """Whether this is a plain pretrained model, as opposed to one that Nestling saved."""
    return read_config(folder).get("model_type") not in (NestlingConfig.model_type, GraftConfig.model_type)


def load_model_tokenizer(model: StreamingModel) -> PreTrainedTokenizerBase:
    """The tokenizer saved with a loaded model, or else that of a graft's backbone."""
    folder = model.config.name_or_path
    if (Path(folder) / "tokenizer.json").is_file():
        return load_tokenizer(folder)
    base = model.config.base if isinstance(model, GraftForCausalLM) else None
    if base and (not Path(base).is_dir() or any(Path(base).glob("tokenizer*"))):
        return load_tokenizer(base, model.config.revision)
    raise InputError(f"{folder} has no tokenizer.json; save the model's tokenizer there")


def fingerprint(model: StreamingModel) -> str:
    """A SHA-256 of the weights and of the settings that give a memory its meaning."""
    config = model.config
    settings = [getattr(config, name) for name in config.defining] + config.adapted_layers()
    return digest(settings, model.own_weights() if isinstance(model, GraftForCausalLM) else model.state_dict())


def _check_size(folder: Path, config: NestlingConfig) -> None:
    """Weights that are missing or of another shape would be allocated before they are refused."""
    stored = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    try:
        with torch.device("meta"):
            count = sum(weight.numel() for weight in NestlingForCausalLM(config).parameters())
    except (RuntimeError, TypeError, OverflowError) as error:
        raise InputError(f"{folder / 'config.json'} describes no model that can be built: {error}") from error
    if count > _LEEWAY * stored:
        raise InputError(f"the weights in {folder} do not fit its config.json, which asks for {count:,} parameters")


def _load_trained(folder: Path, config: NestlingConfig) -> NestlingForCausalLM:
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} has no model.safetensors")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} also holds an adapter (adapter_config.json); merge it into the model or move it")
    _check_size(folder, config)
    try:
        model, found = NestlingForCausalLM.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"cannot load the weights in {folder}: {error}") from error
    if odd := [*found["missing_keys"], *found["unexpected_keys"], *(key for key, *_ in found["mismatched_keys"])]:
        raise InputError(f"the weights in {folder} do not fit its config.json, starting with {min(odd)!r}")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"the weights in {folder} are not finite")
    return model
