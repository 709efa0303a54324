"""What trained and grafted models share: the call, the cache and the continuum levels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from nestling import ops
from nestling.data.rows import UNSCORED
from nestling.errors import InputError
from nestling.memory import State
from nestling.models.batch import next_labels, read_flags
from nestling.models.cache import NestlingCache
from nestling.models.continuum import Continuum, initial_progress
from nestling.models.generation import CACHE_NAME, ForwardOnlyGenerationMixin, given_cache
from nestling.models.level_config import LevelConfig
from nestling.models.levels import Levels, Pairs, Place, Tap
from nestling.models.readout import Readout
from nestling.ops.machine import free_bytes

_LIVE_STATES = 3  # the one to go back to after a failure, the current one, and the next


@dataclass
class NestlingOutput(CausalLMOutputWithPast):
    """A causal model's usual output, with each position's loss [B,T] when `targets` were given."""

    losses: Tensor | None = None


class StreamingModel(PreTrainedModel, ForwardOnlyGenerationMixin):
    """A language model whose memories and continuum levels learn from each row as it is read.

    While `frozen` is true, the levels use what they have learned and learn no more.
    """

    config: LevelConfig

    def __init__(self, config: LevelConfig) -> None:
        config.check()  # `from_pretrained` sets its overrides after the config is made.
        super().__init__(config)
        self.frozen = False
        self.gradient_checkpointing = False
        self.on_chunk: Callable[[Mapping[Place, Pairs]], None] | None = None
        """Shown the gradients of each chunk that closes."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Nothing, as in `LevelConfig`."""

    @property
    def bounded(self) -> bool:
        """Whether the cache has a fixed size."""
        raise NotImplementedError

    def _initial_states(self, batch: int) -> list[State]:
        """One state for each layer, lowest first."""
        raise NotImplementedError

    def _run_layers(
        self,
        first: int,
        x: Tensor,
        ids: Tensor | None,
        states: list[State],
        mask: Tensor | None,
        reset: Tensor | None,
        taps: Mapping[Place, Tap],
    ) -> tuple[Tensor, list[State]]:
        """The layers from `first` on, one for each state. If they reach the top, the result is the head's input."""
        raise NotImplementedError

    def _adapted_matrix(self, place: Place) -> nn.Linear:
        raise NotImplementedError

    def new_cache(self, batch: int = 1) -> NestlingCache:
        """The cache of `batch` rows that have read nothing."""
        states, progress = self._initial_states(batch), None
        if levels := self.levels():
            progress = initial_progress(levels, states[self._lowest_adapted() :], batch, self.config.hidden_size)
        return NestlingCache(states, progress, batch, self.bounded)

    def state_bytes(self) -> int:
        """The `nbytes` of one row's new cache, with nothing allocated."""
        with FakeTensorMode(allow_non_fake_inputs=True):
            return self.new_cache().nbytes

    def check_state_fits(self) -> None:
        """Refuse at once a state that reading would run out of memory for."""
        needed, free = _LIVE_STATES * self.state_bytes(), free_bytes(self.device)
        if needed > free:
            raise InputError(
                f"reading needs about {needed / 2**30:.1f} GiB for its state, but {free / 2**30:.1f} GiB are free; "
                "choose a shorter window, fewer level_layers, or a level_rank such as 256"
            )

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

    def hidden_states(self, input_ids: Tensor, cache: NestlingCache | None = None) -> Tensor:
        """The head's inputs [B,T,D], for reading without the cost of the logits. A given cache is advanced."""
        x, cache = self.get_input_embeddings()(input_ids), self.new_cache(len(input_ids)) if cache is None else cache
        return self._read(
            x,
            input_ids,
            None,
            None,
            None,
            cache,
            Readout(self.get_output_embeddings(), self.config.backend, defer=True),
        )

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
        head = self.get_output_embeddings()
        readout = Readout(head, self.config.backend, defer)
        output: dict[str, Any] = {CACHE_NAME: cache if returns_cache else None}
        if targets is not None:
            targets = targets if mask is None else targets.masked_fill(~mask, UNSCORED)
            losses = self._read(x, input_ids, targets, mask, reset, cache, readout)
            output["losses"] = losses.masked_fill(targets == UNSCORED, 0)
            output["loss"] = _mean(output["losses"], targets)
        else:
            result = self._read(x, input_ids, None, mask, reset, cache, readout)
            output["logits"] = head(result[:, kept]) if defer else result[:, kept]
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
        return self.get_input_embeddings()(ids if mask is None else ids.masked_fill(~mask, 0)), mask, reset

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
        levels = self.levels()
        if len(cache) != self.config.state_count or (levels is None) != (cache.progress is None):
            raise InputError("the cache was made for other layers or levels than this model's")
        if levels is None or cache.progress is None:
            x, states = self._run_layers(0, x, ids, cache.states, mask, reset, {})
            result = readout(x, targets)
        else:
            lowest = self._lowest_adapted()
            x, states = self._run_layers(0, x, ids, cache.states[:lowest], mask, reset, {})
            top = partial(self._run_layers, lowest)
            continuum = Continuum(levels, top, readout, cache.states[lowest:], cache.progress, self.frozen)
            result = continuum.read(x, ids, targets, mask, reset)
            states, cache.progress = states + continuum.states, continuum.progress
        cache.states, cache.length = states, cache.length + x.shape[1]
        return result

    def levels(self) -> Levels | None:
        """The inner optimiser. Made for each call, so that a change of the config's rate or decay holds at once."""
        config = self.config
        if not config.levels:
            return None
        sites = config.sites()
        weights = {site.place: self._adapted_matrix(site.place).weight for site in sites}
        rates, decays = config.for_each_level("level_rate"), config.for_each_level("level_decay")
        return Levels(
            config.levels,
            rates,
            decays,
            config.level_rule,
            config.level_noise,
            config.level_rank,
            sites,
            weights,
            self.on_chunk,
            config.is_nested,
        )

    def _call_layer(self, layer: Callable[..., Any], index: int, taps: Mapping[Place, Tap], *arguments: Any) -> Any:
        """`layer(*arguments, its taps)`, to be computed again in the backward pass under gradient checkpointing."""
        own = {matrix: tap for (at, matrix), tap in taps.items() if at == index}
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            # The reentrant kind would hide the state and the taps from autograd.
            return checkpoint(layer, *arguments, own, use_reentrant=False)
        return layer(*arguments, own)

    def _lowest_adapted(self) -> int:
        return self.config.adapted_layers()[0]


def _mean(losses: Tensor, labels: Tensor) -> Tensor:
    return losses.sum() / (labels != UNSCORED).sum().clamp(min=1)
