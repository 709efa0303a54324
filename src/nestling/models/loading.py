"""Opening a trained model's folder, and telling one model from another."""

import hashlib
import inspect
import json
from pathlib import Path

import torch
from safetensors import SafetensorError

from nestling.errors import InputError
from nestling.models.config import NestlingConfig
from nestling.models.model import NestlingForCausalLM

# The settings that change what a memory means, besides the shapes of the weights.
_DEFINING = ("mixer", "mixer_options", "chunk_size", "window", "num_attention_heads")
_DEFINING_LEVELS = ("levels", "level_matrices", "level_rank")


@torch.inference_mode(False)  # The levels take gradients through the weights, even then.
def load(folder: str | Path) -> NestlingForCausalLM:
    """The model in a folder, ready to read. Only JSON and safetensors are opened, and no code is run."""
    folder = Path(folder)
    config = _load_config(folder)
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} has no model.safetensors")
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} also holds an adapter (adapter_config.json); merge it into the model or move it")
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


def fingerprint(model: NestlingForCausalLM) -> str:
    """A SHA-256 of the weights and of the settings that give a memory its meaning."""
    config = model.config
    settings = [getattr(config, name) for name in _DEFINING + _DEFINING_LEVELS] + config.adapted_layers()
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, weight in sorted(model.state_dict().items()):
        digest.update(f"{name}{list(weight.shape)}".encode())
        digest.update(weight.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def _load_config(folder: Path) -> NestlingConfig:
    path = folder / "config.json"
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; a model is the folder that `nestling train --out` wrote")
    if not path.is_file():
        raise InputError(f"{folder} holds no model: it has no config.json")
    try:
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict) or settings.get("model_type") != NestlingConfig.model_type:
            kind = settings.get("model_type") if isinstance(settings, dict) else None
            raise InputError(f"not a Nestling model (its model_type is {kind!r})")
        # Other keys could make transformers open other kinds of weights, or fetch kernels.
        known = {*inspect.signature(NestlingConfig.__init__).parameters, "dtype"}
        ours = {name: value for name, value in settings.items() if name in known}
        return NestlingConfig(**ours, name_or_path=str(folder))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
