"""`graft`: from a pretrained model to one that reads any length."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from nestling.errors import InputError
from nestling.models.graft.backbone import backbone_fingerprint, check_family, hub_commit, open_backbone
from nestling.models.graft.config import GraftConfig
from nestling.models.graft.model import GraftForCausalLM

_COPIED = 12
_NOISE_SHARE = 0.65

logger = logging.getLogger(__name__)


@torch.inference_mode(False)  # The levels take gradients through the weights, even then.
def graft(
    pretrained: PreTrainedModel | str | Path,
    window: int | None = 512,
    sinks: int = 4,
    memory: str | None = "gated_delta",
    levels: Sequence[int] = (256, 1024),
    revision: str | None = None,
    **settings: Any,
) -> GraftForCausalLM:
    """Give a Llama, Mistral, Qwen2 or Qwen3 model a bounded window, a delta memory and continuum levels.

    Args:
        pretrained: a hub name, a folder, or a model, which is frozen and becomes part of the result.
        window: the tokens that attention sees, counting the token itself but not the sinks. None means all.
        sinks: how many of a document's first tokens stay in view.
        memory: "gated_delta" keeps what leaves the window, once `nestling.training.train_graft` has trained it.
        levels: the chunk lengths of the levels, which need no training. () gives none.
        revision: a branch, tag or commit on the hub.
        settings: further arguments of `GraftConfig`, such as `lora_rank` and `level_rank`.
    """
    settings |= {"window": window, "sinks": sinks, "memory": memory, "levels": levels}
    GraftConfig.checked_settings(settings)  # before any download
    backbone = open_backbone(pretrained, revision) if isinstance(pretrained, str | Path) else _checked(pretrained)
    own = backbone.config
    source = own.name_or_path
    config = GraftConfig(
        base=str(Path(source).absolute()) if source and Path(source).is_dir() else source or None,
        revision=hub_commit(pretrained, revision) if isinstance(pretrained, str | Path) else revision,
        base_fingerprint=backbone_fingerprint(backbone),
        **{name: getattr(own, name) for name in ("vocab_size", "hidden_size", "num_hidden_layers")},
        **{
            name: getattr(backbone.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        },
        level_noise=_noise_level(backbone),
        name_or_path=source,
    ).changed(**settings)
    if window and window > own.max_position_embeddings:
        logger.warning("the window is longer than the %d positions of %s", own.max_position_embeddings, source)
    model = GraftForCausalLM(config, backbone.requires_grad_(False))
    model.reference_is_checked = isinstance(pretrained, str | Path)
    return model


@torch.no_grad()
def _noise_level(backbone: PreTrainedModel) -> float:
    """The loss in nats above which a chunk counts as noise: most of a blind guess's.

    To a backbone that cannot even copy a few tokens all text is that hard, so its bar is set well above that loss.
    """
    vocabulary = backbone.config.vocab_size
    ids = (torch.arange(1, _COPIED + 1, device=backbone.device) * 7919 % vocabulary).repeat(2)
    logits = backbone.eval()(ids[None], use_cache=False).logits[0, _COPIED:-1]
    copying = float(F.cross_entropy(logits.float(), ids[_COPIED + 1 :]))
    if not math.isfinite(copying):
        raise InputError(f"the outputs of {backbone.config.name_or_path or 'the model'} are not finite")
    return round(max(_NOISE_SHARE * math.log(vocabulary), 2 * copying), 1)


def _checked(model: Any) -> PreTrainedModel:
    check_family(getattr(getattr(model, "config", None), "model_type", None), type(model).__name__)
    if not type(model).__name__.endswith("ForCausalLM") or hasattr(model, "peft_config"):
        raise InputError(f"a graft needs a plain causal language model with its head, not this {type(model).__name__}")
    if any(weight.is_inference() or not weight.is_floating_point() for weight in model.parameters()):
        raise InputError("a graft needs weights that are not quantised, and that were made outside inference mode")
    return model
