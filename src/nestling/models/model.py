"""The language model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from nestling import ops
from nestling.errors import InputError
from nestling.memory import State
from nestling.memory.blocks import Linear, RMSNorm
from nestling.models.batch import next_labels, read_flags
from nestling.models.blocks import Block
from nestling.models.cache import NestlingCache
from nestling.models.config import NestlingConfig
from nestling.models.continuum import Continuum, initial_progress
from nestling.models.generation import CACHE_NAME, ForwardOnlyGenerationMixin, given_cache
from nestling.models.levels import Levels, Place, Tap, deal_sites
from nestling.models.readout import UNSCORED, Readout
from nestling.ops.backends import working_dtype

INIT_STD = 0.02


@dataclass
class NestlingOutput(CausalLMOutputWithPast):
    """A causal model's usual output, with each position's loss [B,T] when `targets` were given."""

    losses: Tensor | None = None


class NestlingForCausalLM(PreTrainedModel, ForwardOnlyGenerationMixin):
    """A language model whose memories and continuum levels learn from each row as it is read.

    While `frozen` is true, the levels use what they have learned and learn no more.
    """

    config: NestlingConfig
    config_class = NestlingConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: NestlingConfig) -> None:
        config.check()  # `from_pretrained` sets its overrides after the config is made.
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.backend)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.frozen = False
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Transformers makes `nn.init` pass over the weights that it loaded."""
        if module is self.embed_tokens or module is self.lm_head:
            nn.init.normal_(module.weight, std=INIT_STD)
        elif isinstance(module, nn.Linear) and any(module in block.outputs for block in self._blocks()):
            # What is added to the residual stream starts small, so that its size does not grow with depth.
            nn.init.normal_(module.weight, std=INIT_STD / math.sqrt(2 * len(self.layers)))
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()

    @property
    def backend(self) -> str:
        """The back end that the mixers run on."""
        chosen = getattr(self.layers[0].mixer, "backend", "torch")
        return ops.resolve_backend(chosen, self.device, working_dtype(self.embed_tokens.weight))

    def new_cache(self, batch: int = 1) -> NestlingCache:
        """The cache of `batch` rows that have read nothing."""
        mixers = [block.mixer for block in self._blocks()]
        states, progress = [mixer.initial_state(batch) for mixer in mixers], None
        if levels := self._levels():
            progress = initial_progress(levels, states[self._lowest_adapted() :], batch, self.config.hidden_size)
        return NestlingCache(states, progress, batch, all(mixer.bounded for mixer in mixers))

    def score(
        self,
        input_ids: Tensor,
        targets: Tensor,
        cache: NestlingCache | None = None,
        mask: Tensor | None = None,
        reset: Tensor | None = None,
    ) -> Tensor:
        """The loss [B,T] of each target, which is the token after that input, or -100 to leave it unscored."""
        return self(input_ids, mask, targets=targets, reset=reset, cache=cache, return_dict=True).losses

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: NestlingCache | None = None,
        past_key_values: NestlingCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        reset: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> NestlingOutput | tuple[Any, ...]:
        """Read tokens [B,T], advancing a given cache in place.

        A document starts where `position_ids` is 0 or `reset` is true. `labels` are shifted here, as usual. `targets`
        are shifted already, as in `score`, and give `loss` and `losses` but no logits.
        """
        if output_attentions or output_hidden_states:
            raise InputError("a Nestling model does not return attentions or hidden states")
        if labels is not None and targets is not None:
            raise InputError("give labels or targets, not both")
        cache = given_cache(cache, past_key_values)
        returns_cache = cache is not None or (self.config.use_cache if use_cache is None else use_cache)
        x, mask, reset = self._embed(input_ids, inputs_embeds, attention_mask, position_ids, reset, cache)
        if input_ids is not None and mask is not None:
            input_ids = input_ids.masked_fill(~mask, 0)
        cache = self.new_cache(len(x)) if cache is None else cache
        for name, given in (("labels", labels), ("targets", targets)):
            if given is not None and given.shape != x.shape[:2]:
                raise InputError(f"{name} must have the inputs' shape {list(x.shape[:2])}, not {list(given.shape)}")

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        defer = labels is None and not (isinstance(logits_to_keep, int) and logits_to_keep == 0)
        readout = Readout(self.lm_head, self.config.backend, defer)
        output: dict[str, Any] = {CACHE_NAME: cache if returns_cache else None}
        if targets is not None:
            targets = targets if mask is None else targets.masked_fill(~mask, UNSCORED)
            losses = self._read(x, input_ids, targets, mask, reset, cache, readout)
            output["losses"] = losses.masked_fill(targets == UNSCORED, 0)
            output["loss"] = _mean(output["losses"], targets)
        else:
            result = self._read(x, input_ids, None, mask, reset, cache, readout)
            output["logits"] = self.lm_head(result[:, kept]) if defer else result[:, kept]
            if labels is not None:
                labels = next_labels(labels, mask, reset)
                output["loss"] = _mean(ops.cross_entropy(result, labels, backend=self.config.backend), labels)
        return NestlingOutput(**output).to_tuple() if return_dict is False else NestlingOutput(**output)

    def _embed(
        self,
        ids: Tensor | None,
        embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        reset: Tensor | None,
        cache: NestlingCache | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Check a call's inputs, and return the embeddings [B,T,D] with `mask` and `reset`."""
        given = embeds if ids is None else ids
        if given is None or (ids is not None and embeds is not None):
            raise InputError("give either input_ids or inputs_embeds")
        if ids is None and self.config.levels and not self.frozen:
            raise InputError("the levels learn from token ids: give input_ids, or set model.frozen for inputs_embeds")
        if given.ndim != (3 if ids is None else 2) or not given.numel():
            raise InputError(f"the inputs must be [B,T] ids or [B,T,D] embeddings, not {list(given.shape)}")
        if cache is not None and cache.rows != len(given):
            raise InputError(f"the inputs have {len(given)} rows, but the cache has {cache.rows}")
        mask, reset = read_flags(given, attention_mask, position_ids, reset, fresh=cache is None)
        if ids is None:
            return given if mask is None else given.masked_fill(~mask[..., None], 0), mask, reset
        return self.embed_tokens(ids if mask is None else ids.masked_fill(~mask, 0)), mask, reset

    def _read(
        self,
        x: Tensor,
        ids: Tensor | None,
        targets: Tensor | None,
        mask: Tensor | None,
        reset: Tensor | None,
        cache: NestlingCache,
        readout: Readout,
    ) -> Tensor:
        """Run all layers and the readout. The cache changes only once they have succeeded."""
        levels = self._levels()
        if len(cache) != len(self.layers) or (levels is None) != (cache.progress is None):
            raise InputError("the cache was made for other layers or levels than this model's")
        if levels is None or cache.progress is None:
            x, states = self._run_top(x, cache.states, mask, reset, {})
            result = readout(x, targets)
        else:
            lowest = self._lowest_adapted()
            x, states = self._run_layers(0, x, cache.states[:lowest], mask, reset, {})
            continuum = Continuum(levels, self._run_top, readout, cache.states[lowest:], cache.progress)
            result = continuum.read(x, None if self.frozen else ids, targets, mask, reset)
            states, cache.progress = states + continuum.states, continuum.progress
        cache.states, cache.length = states, cache.length + x.shape[1]
        return result

    def _run_top(
        self, x: Tensor, states: list[State], mask: Tensor | None, reset: Tensor | None, taps: Mapping[Place, Tap]
    ) -> tuple[Tensor, list[State]]:
        """The last layers, one for each state, and the final norm."""
        x, states = self._run_layers(len(self.layers) - len(states), x, states, mask, reset, taps)
        return self.norm(x), states

    def _run_layers(
        self,
        first: int,
        x: Tensor,
        states: list[State],
        mask: Tensor | None,
        reset: Tensor | None,
        taps: Mapping[Place, Tap],
    ) -> tuple[Tensor, list[State]]:
        new_states = []
        for layer, state in enumerate(states, first):
            arguments = (x, state, mask, reset, {matrix: tap for (at, matrix), tap in taps.items() if at == layer})
            if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                # The reentrant kind would hide the state and the taps from autograd.
                x, state = checkpoint(self.layers[layer], *arguments, use_reentrant=False)
            else:
                x, state = self.layers[layer](*arguments)
            new_states.append(state)
        return x, new_states

    def _levels(self) -> Levels | None:
        """Made for each call, so that a change of the config's rate or decay takes effect at once."""
        config = self.config
        if not config.levels:
            return None
        sites = deal_sites(len(config.levels), config.adapted_layers(), config.level_matrices)
        weights = {(layer, name): getattr(self.layers[layer].mlp, name).weight for (layer, name), _ in sites}
        rates, decays = config.for_each_level("level_rate"), config.for_each_level("level_decay")
        return Levels(config.levels, rates, decays, config.level_rank, sites, weights)

    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))

    def _lowest_adapted(self) -> int:
        return self.config.adapted_layers()[0]


def cache_bytes(config: NestlingConfig, batch: int = 1, tokens: int = 0) -> int:
    """The `nbytes` of a float32 model's cache, with nothing allocated. Only full attention depends on `tokens`."""
    with torch.device("meta"):
        cache = NestlingForCausalLM(config).new_cache(batch)
    growing = 0 if cache.bounded else len(cache.states) + (len(cache.progress.starts) if cache.progress else 0)
    return cache.nbytes + growing * batch * tokens * 2 * config.hidden_size * torch.float32.itemsize


def _mean(losses: Tensor, labels: Tensor) -> Tensor:
    return losses.sum() / (labels != UNSCORED).sum().clamp(min=1)
