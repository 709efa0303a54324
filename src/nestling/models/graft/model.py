"""A frozen pretrained model with a window, a delta memory and continuum levels."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nestling import ops
from nestling.errors import InputError
from nestling.memory import State
from nestling.models.graft import storage
from nestling.models.graft.backbone import read_config
from nestling.models.graft.config import GraftConfig
from nestling.models.graft.gating import GATE_MEMORIES, GatePath
from nestling.models.graft.layer import layer_reach, run_layer
from nestling.models.graft.recall import RecallMemory
from nestling.models.graft.window import Reach, WindowPass
from nestling.models.levels import Place, Tap
from nestling.models.pieces import cut_rounds, join_rounds
from nestling.models.streaming import StreamingModel
from nestling.ops.backends import working_dtype
from nestling.ops.flags import by_row

_LORA_MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj"]


class GraftForCausalLM(StreamingModel):
    """Made by `nestling.graft`. Only the memory and LoRA train, and only they are saved."""

    config: GraftConfig
    config_class = GraftConfig
    supports_gradient_checkpointing = True

    def __init__(
        self,
        config: GraftConfig,
        backbone: PreTrainedModel,
        memory: RecallMemory | None = None,
        paths: nn.ModuleList | None = None,
    ) -> None:
        super().__init__(config)
        self.post_init()  # Before there are any weights for it to initialise.
        self.backbone, self.memory, self.paths = backbone, memory, paths
        self.reference_is_checked = True
        """False if the backbone came as an object, which may differ from the files that it names."""
        table = self.get_output_embeddings().weight
        if config.memory in GATE_MEMORIES and paths is None:
            heads, size = backbone.config.num_attention_heads, backbone.model.layers[0].self_attn.head_dim
            made = (GatePath(str(config.memory), config.hidden_size, heads, size) for _ in backbone.model.layers)
            self.paths = nn.ModuleList(made).to(table.device, working_dtype(table))
        if config.memory == "gated_delta" and memory is None:
            self.memory = RecallMemory(
                config.hidden_size, config.memory_heads, config.memory_features, config.memory_spans
            )
            self.memory.to(table.device, working_dtype(table)).fit_tokens(table)
        if config.lora_rank and not hasattr(backbone, "peft_config"):
            from peft import LoraConfig, inject_adapter_in_model

            rank = config.lora_rank
            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=_LORA_MATRICES), backbone)
        self.eval()

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Linear:
        return self.backbone.get_output_embeddings()

    @property
    def backend(self) -> str:
        """The back end that the memory and the MLPs' gates run on."""
        return ops.resolve_backend(self.config.backend, self.device, working_dtype(self.get_output_embeddings().weight))

    @property
    def bounded(self) -> bool:
        return self.config.window is not None

    def variant(self, /, **settings: Any) -> Self:
        """The graft with other settings, such as `window=1024` or `memory=None`. It shares this one's weights.

        A memory of another kind starts untrained.
        """
        if not settings:
            return self
        config = self.config.changed(**settings)
        keeps_memory = config.memory == self.config.memory
        fixed = ("memory_heads", "memory_features", "memory_spans") if self.memory and keeps_memory else ()
        sizes = {name: getattr(self.config, name) for name in fixed}
        if config.lora_rank and hasattr(self.backbone, "peft_config"):
            sizes["lora_rank"] = self.backbone.peft_config["default"].r
        for name, size in sizes.items():
            if getattr(config, name) != size:
                raise InputError(f"{name} is fixed at {size} by the graft's weights")
        other = type(self)(config, self.backbone, *((self.memory, self.paths) if keeps_memory else ()))
        other.frozen, other.reference_is_checked = self.frozen, self.reference_is_checked
        other.generation_config = copy.deepcopy(self.generation_config)
        return other

    def own_weights(self) -> dict[str, Tensor]:
        """The memory's and LoRA's tensors."""
        lora = bool(self.config.lora_rank)
        return {
            name: x
            for name, x in self.state_dict().items()
            if name.startswith(("memory.", "paths.")) or (lora and ".lora_" in name)
        }

    def save_pretrained(self, save_directory: str | Path, **_: Any) -> None:
        """Write the config and the graft's own weights. A backbone that exists nowhere else is saved with them."""
        storage.save(Path(save_directory), self.config, self.own_weights(), self.backbone, self.reference_is_checked)

    @classmethod
    def from_folder(cls, folder: Path, config: GraftConfig) -> Self:
        """The graft that `save_pretrained` wrote."""
        model = cls(config, storage.open_base(folder, config))
        storage.load_weights(folder, model.own_weights())
        return model

    @classmethod
    def from_pretrained(cls, folder: str | Path, *_: Any, dtype: Any = None, **kwargs: Any) -> Self:
        """What `AutoModelForCausalLM` calls. `nestling.load` is the plain way."""
        config = kwargs.get("config") or GraftConfig.from_saved(read_config(folder), folder)
        with torch.inference_mode(False):
            model = cls.from_folder(Path(folder), config)
            if dtype not in (None, "auto"):
                model.backbone.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
            if (place := kwargs.get("device_map")) not in (None, "auto"):
                devices = set(place.values()) if isinstance(place, dict) else {place}
                if len(devices) != 1:
                    raise InputError(f"a graft runs on one device, unlike the device_map {place}")
                model.to(devices.pop())
        return model

    def _initial_states(self, batch: int) -> list[State]:
        states: list[State] = []
        for layer in self.backbone.model.layers:
            shape = (self.backbone.config.num_key_value_heads, layer.self_attn.head_dim)
            states.append(layer_reach(layer, self.config).initial_state(batch, *shape, layer.mlp.up_proj.weight))
        for state, path in zip(states, self.paths or (), strict=False):
            state["matrix"] = cast(GatePath, path).initial_matrix(batch)
        if self.memory and self.config.window:
            states.append(self.memory.initial_state(batch, self.config.window))
        return states

    def _adapted_matrix(self, place: Place) -> nn.Linear:
        return getattr(self.backbone.model.layers[place[0]].mlp, f"{place[1]}_proj")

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
        if not states or (mask is None and reset is None):
            return self._run_piece(first, x, ids, states, None, taps)
        # Each round holds the real tokens of one document from each row, moved to the front.
        blank, outputs = x.new_zeros(x.shape[:2], dtype=torch.long), []
        rounds = cut_rounds(blank, None, mask, reset, [0] * len(x), x.shape[1])
        for round_ in rounds:
            if any(resets := [piece.resets for piece in round_.pieces]):
                rows = torch.tensor(resets, device=x.device)
                states = [type(state)({name: by_row(rows, 0, old) for name, old in state.items()}) for state in states]
            count = None if round_.mask is None else round_.mask.sum(1)
            tokens = None if ids is None else round_.take(ids)
            output, states = self._run_piece(first, round_.take(x), tokens, states, count, taps)
            outputs.append(output)
        return join_rounds(rounds, outputs, x.shape[1]), states

    def _run_piece(
        self,
        first: int,
        x: Tensor,
        ids: Tensor | None,
        states: list[State],
        count: Tensor | None,
        taps: Mapping[Place, Tap],
    ) -> tuple[Tensor, list[State]]:
        """`_run_layers` for rows that stay within one document, and whose first `count` [B] tokens are real."""
        stack, new_states = self.backbone.model, []
        passes: dict[Reach, WindowPass] = {}
        for index, (layer, state) in enumerate(zip(stack.layers[first:], states, strict=False), first):
            if (reach := layer_reach(layer, self.config)) not in passes:
                groups = layer.self_attn.num_key_value_groups
                passes[reach] = WindowPass(reach, stack.rotary_emb, state["length"], count, x, groups)
            path = self.paths[index] if self.paths else None
            x, state = self._call_layer(run_layer, index, taps, layer, self.config, path, x, state, passes[reach])
            new_states.append(state)
        if first + len(states) < self.config.state_count:
            return x, new_states
        x = stack.norm(x)
        if self.memory and self.config.has_memory:
            if ids is None:
                raise InputError("a graft's memory stores tokens, so it needs input_ids and not inputs_embeds")
            table = self.get_output_embeddings().weight
            change, state = self.memory(x, ids, table, states[-1], count, self.config.sinks, self.config.backend)
            x, new_states = x + change, [*new_states, state]
        return x, new_states
