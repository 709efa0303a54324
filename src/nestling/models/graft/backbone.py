"""Opening a pretrained model, and knowing it again."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from nestling.data.hub import cached_model, is_cached
from nestling.data.settings import read_settings
from nestling.errors import InputError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def read_config(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """The config.json of a folder or a hub name."""
    return read_settings(_config_path(source, revision), json.loads, "JSON")


def hub_commit(source: str | Path, revision: str | None) -> str | None:
    """The commit that a hub name stands for now. A folder has none."""
    return None if Path(source).exists() else _config_path(source, revision).parent.name


def _config_path(source: str | Path, revision: str | None) -> Path:
    folder = Path(source)
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"{source} holds no model: it has no config.json")
        return folder / "config.json"
    # What can only be a mistyped path is not sent to the hub.
    if folder.exists() or len(folder.parts) != 2 or folder.is_absolute():
        raise InputError(f"{source} is not a folder, nor a hub name such as HuggingFaceTB/SmolLM2-135M")
    try:
        is_here = is_cached(source, revision, "config.json")
        return Path(hf_hub_download(folder.as_posix(), "config.json", revision=revision, local_files_only=is_here))
    except Exception as error:  # The hub's client and its HTTP library share no narrower class.
        raise InputError(
            f"{source} is not a folder, nor a model that the Hugging Face hub could supply ({_gist(error)})"
        ) from error


def check_family(model_type: object, name: object) -> None:
    """Refuse an architecture whose layers a graft cannot run."""
    if model_type not in FAMILIES:
        raise InputError(
            f"{name} is not a Nestling model, and its architecture {model_type!r} cannot be grafted; "
            f"the supported ones are {', '.join(FAMILIES)}"
        )


@torch.inference_mode(False)  # The levels take gradients through the weights, even then.
def open_backbone(source: str | Path, revision: str | None = None) -> PreTrainedModel:
    """A pretrained model in float32. Only JSON and safetensors are opened, and no code is run."""
    settings = read_config(source, revision)
    check_family(settings.get("model_type"), source)
    if settings.get("quantization_config"):
        raise InputError(f"{source} is quantised, and the levels need plain weights; use the model that it came from")
    if (Path(source) / "adapter_config.json").exists():
        raise InputError(f"{source} also holds an adapter (adapter_config.json); merge it into the model or move it")
    name = str(Path(source).absolute()) if Path(source).exists() else Path(source).as_posix()
    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            str(cached_model(source, revision) or name),  # Given its name, transformers would go online regardless.
            revision=revision,
            dtype=torch.float32,
            attn_implementation="sdpa",  # A config could name a kernel to fetch.
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"cannot load the weights of {source}: {_gist(error)}") from error
    if found["missing_keys"]:
        raise InputError(f"the weights of {source} lack {min(found['missing_keys'])!r}")
    model.config.name_or_path = model.name_or_path = name
    return model


def own_weights(backbone: PreTrainedModel) -> dict[str, Tensor]:
    """The pretrained weights under their original names, with or without LoRA around them."""
    weights = backbone.state_dict()
    return {name.replace(".base_layer", ""): weight for name, weight in weights.items() if ".lora_" not in name}


def digest(settings: object, weights: Mapping[str, Tensor]) -> str:
    """A SHA-256 of JSON-like settings, and of the weights' names, shapes and float32 values."""
    total = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, weight in sorted(weights.items()):
        total.update(f"{name}{list(weight.shape)}".encode())
        total.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return total.hexdigest()


def backbone_fingerprint(backbone: PreTrainedModel) -> str:
    """Tells one pretrained model, or one revision of it, from another."""
    return digest([backbone.config.model_type, backbone.config.num_attention_heads], own_weights(backbone))


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
