"""A graft's folder: config.json, graft.safetensors, and a reference to the backbone."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from nestling.errors import InputError
from nestling.files import atomic_write
from nestling.models.auto_map import write_stub
from nestling.models.graft.backbone import backbone_fingerprint, open_backbone, own_weights
from nestling.models.graft.config import GraftConfig

WEIGHTS = "graft.safetensors"
BACKBONE = "backbone"


def save(
    folder: Path, config: GraftConfig, weights: Mapping[str, Tensor], backbone: PreTrainedModel, checked: bool
) -> None:
    """Write a graft. Unless its reference is `checked`, that must first prove to lead to the same weights."""
    if config.base and Path(config.base).resolve() == folder.resolve():
        raise InputError(f"{folder} holds the graft's backbone; choose another folder for the graft")
    folder.mkdir(parents=True, exist_ok=True)
    config = config.changed()
    if not config.base or not (checked or _leads_home(config)):
        backbone.save_pretrained(folder / BACKBONE, state_dict=own_weights(backbone))
        config.base, config.revision = BACKBONE, None
    elif Path(config.base) == (folder / BACKBONE).absolute():
        config.base = BACKBONE
    with atomic_write(folder / WEIGHTS) as temporary:
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, temporary)
    write_stub(folder, config.auto_map)
    with atomic_write(folder / "config.json") as temporary:
        config.to_json_file(temporary)


def open_base(folder: Path, config: GraftConfig) -> PreTrainedModel:
    """The frozen backbone that a saved graft refers to. `config.base` then names it from anywhere."""
    if not config.base:
        raise InputError(f"{folder / 'config.json'} names no base model")
    if (folder / config.base).is_dir():
        config.base = str((folder / config.base).absolute())
    try:
        backbone = open_backbone(config.base, config.revision)
    except InputError as error:
        raise InputError(
            f'cannot open the base model of {folder}: {error}\nIf it has moved, change "base" in its config.json.'
        ) from error
    if backbone_fingerprint(backbone) != config.base_fingerprint:
        raise InputError(f"{folder} was grafted onto other weights than those now in {config.base}")
    for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
        if getattr(config, name) != getattr(backbone.config, name):
            raise InputError(f"the {name} in {folder / 'config.json'} is not that of {config.base}")
    return backbone.requires_grad_(False)


@torch.no_grad()
def load_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    """Fill `weights` from the folder."""
    try:
        saved = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot load {folder / WEIGHTS}: {error}") from error
    for name in sorted({*saved, *weights}):
        if name not in saved or name not in weights or saved[name].shape != weights[name].shape:
            raise InputError(f"the weights in {folder} do not fit its config.json, starting with {name!r}")
        if not saved[name].isfinite().all():
            raise InputError(f"the weights in {folder} are not finite")
        weights[name].copy_(saved[name])


def _leads_home(config: GraftConfig) -> bool:
    try:
        return backbone_fingerprint(open_backbone(str(config.base), config.revision)) == config.base_fingerprint
    except InputError:
        return False
