"""The language model that is trained from scratch."""

import math
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from nestling import ops
from nestling.backbone.linear import Int8Linear
from nestling.continuum.hooks import Hooks, MatrixId
from nestling.engine.auto_map import write_stub
from nestling.errors import InputError
from nestling.files import naming_write_errors
from nestling.memory import State
from nestling.memory.blocks import Linear, RMSNorm
from nestling.memory.deep import DeepMemory
from nestling.models.blocks import Block
from nestling.models.config import NestlingConfig
from nestling.models.decoding import TrainedStep, can_decode_natively
from nestling.models.streaming import StreamingModel
from nestling.ops.backends import working_dtype
from nestling.outputs import check_output_folder, default_mode, model_files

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
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.backend)
        self.lm_head: nn.Linear = Linear(config.hidden_size, config.vocab_size)
        self.stored_fingerprint: str | None = None
        """That of the weights as they were stored, if they have been converted to another precision since."""
        self.post_init()
        self.tie_weights()  # transformers 5.0 leaves this out on the meta device, where we count sizes.

    def _init_weights(self, module: nn.Module) -> None:
        """Transformers makes `nn.init` pass over the weights that it loaded."""
        if module is self.embed_tokens or module is self.lm_head:
            nn.init.normal_(module.weight, std=INIT_STD)
        elif isinstance(module, nn.Linear) and any(module in block.outputs for block in self._blocks()):
            # What is added to the residual stream starts small, so that its size does not grow with depth.
            nn.init.normal_(module.weight, std=INIT_STD / math.sqrt(2 * len(self.layers)))
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()

    def _initialize_missing_keys(self, *args: Any, **kwargs: Any) -> None:
        """Loading leaves empty the buffers that a mixer does not save, so they are taken from a new mixer."""
        super()._initialize_missing_keys(*args, **kwargs)
        for layer, block in enumerate(self._blocks()):
            unsaved = dict(block.mixer.named_buffers()).keys() - block.mixer.state_dict().keys()
            if unsaved:
                new_mixer = self.config.create_mixer(layer)
                for name in unsaved:
                    block.mixer.get_buffer(name).copy_(new_mixer.get_buffer(name))

    @property
    def backend(self) -> str:
        """The back end that the mixers run on: the kernels', if any of them is on those."""
        dtype = working_dtype(self.embed_tokens.weight)
        chosen = []
        for block in self._blocks():
            is_deep = any(isinstance(part, DeepMemory) for part in block.mixer.modules())
            chosen.append(ops.resolve_backend(getattr(block.mixer, "backend", "torch"), self.device, dtype, is_deep))
        return next((kernels for kernels in ("native", "cuda") if kernels in chosen), chosen[0])

    @property
    def bounded(self) -> bool:
        return all(block.mixer.bounded for block in self._blocks())

    @property
    def precision(self) -> str:
        if isinstance(self.lm_head, Int8Linear):
            return "int8"
        return str(self.embed_tokens.weight.dtype).removeprefix("torch.")

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def shard_units(self) -> list[Block]:
        """The blocks that FSDP may gather and free one by one.

        The levels run the others once for each chunk, as often as a process's own rows need, and differentiate them
        in between. So those stay gathered for the whole pass.
        """
        return self._blocks()[: min(self.config.adapted_layers(), default=None)]

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """As in transformers, with the stub that the config's `auto_map` names. Another kind of model is kept."""
        if self.precision == "int8":
            raise InputError("a model in int8 cannot be saved; load it in float32 for that")
        folder = Path(save_directory)
        check_output_folder(folder, model_files(self.config.model_type, "model.safetensors"), flag="")
        with naming_write_errors(folder / "model.safetensors"):
            super().save_pretrained(folder, *args, **kwargs)
        write_stub(folder, self.config.auto_map)
        mode = default_mode(folder)
        for weights in folder.glob("model*.safetensors"):  # That library makes its files private.
            weights.chmod(mode)

    def initial_layer_states(self, batch: int) -> list[State]:
        return [block.mixer.initial_state(batch) for block in self._blocks()]

    def run_layers(
        self,
        first: int,
        x: Tensor,
        ids: Tensor | None,
        states: list[State],
        mask: Tensor | None,
        reset: Tensor | None,
        hooks: Hooks,
    ) -> tuple[Tensor, list[State]]:
        new_states = []
        for layer, state in enumerate(states, first):
            x, state = self._call_layer(self.layers[layer], layer, hooks, x, state, mask, reset)
            new_states.append(state)
        return self.norm(x) if first + len(states) == len(self.layers) else x, new_states

    def mlp_matrix(self, matrix_id: MatrixId) -> nn.Linear:
        layer, name = matrix_id
        return cast(nn.Linear, self._blocks()[layer].mlp.get_submodule(name))

    def native_step(self) -> TrainedStep | None:
        return TrainedStep(self) if can_decode_natively(self) else None

    def state_bytes(self) -> int:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return self.new_cache().nbytes

    def fingerprint(self) -> str:
        return self.stored_fingerprint or super().fingerprint()

    def _blocks(self) -> list[Block]:
        return cast(list[Block], list(self.layers))


def cache_bytes(config: NestlingConfig, batch: int = 1, tokens: int = 0) -> int:
    """The `nbytes` of a float32 model's cache, with nothing allocated. Only full attention depends on `tokens`."""
    with torch.device("meta"):
        model = NestlingForCausalLM(config)
        cache = model.new_cache(batch)
    grows = [not block.mixer.bounded for block in model._blocks()]
    growing = sum(grows) + (sum(grows[-len(cache.levels.starts) :]) if cache.levels else 0)
    return cache.nbytes + growing * batch * tokens * 2 * config.memory_width * torch.float32.itemsize
