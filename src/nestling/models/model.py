"""The language model that is trained from scratch."""

import math
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nestling import ops
from nestling.memory import State
from nestling.memory.blocks import Linear, RMSNorm
from nestling.models.blocks import Block
from nestling.models.config import NestlingConfig
from nestling.models.levels import Place, Tap
from nestling.models.streaming import StreamingModel
from nestling.ops.backends import working_dtype

INIT_STD = 0.02


class NestlingForCausalLM(StreamingModel):
    """A stack of memories and MLPs, which continuum levels may adapt."""

    config: NestlingConfig
    config_class = NestlingConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: NestlingConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.backend)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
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

    @property
    def bounded(self) -> bool:
        return all(block.mixer.bounded for block in self._blocks())

    def _initial_states(self, batch: int) -> list[State]:
        return [block.mixer.initial_state(batch) for block in self._blocks()]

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
        new_states = []
        for layer, state in enumerate(states, first):
            arguments = (x, state, mask, reset, {matrix: tap for (at, matrix), tap in taps.items() if at == layer})
            if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                # The reentrant kind would hide the state and the taps from autograd.
                x, state = checkpoint(self.layers[layer], *arguments, use_reentrant=False)
            else:
                x, state = self.layers[layer](*arguments)
            new_states.append(state)
        return self.norm(x) if first + len(states) == len(self.layers) else x, new_states

    def _adapted_matrix(self, place: Place) -> nn.Linear:
        return getattr(self.layers[place[0]].mlp, place[1])

    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))


def cache_bytes(config: NestlingConfig, batch: int = 1, tokens: int = 0) -> int:
    """The `nbytes` of a float32 model's cache, with nothing allocated. Only full attention depends on `tokens`."""
    with torch.device("meta"):
        cache = NestlingForCausalLM(config).new_cache(batch)
    growing = 0 if cache.bounded else len(cache.states) + (len(cache.progress.starts) if cache.progress else 0)
    return cache.nbytes + growing * batch * tokens * 2 * config.hidden_size * torch.float32.itemsize
