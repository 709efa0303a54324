"""Local training (FedNL's level 1): training a graft on one site's examples, through the memory's writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn

from nestling import ops
from nestling.engine.controls import bare_backbone
from nestling.federated.baselines import ProximalTerm
from nestling.federated.drift import DriftCorrection
from nestling.federated.examples import SiteExample
from nestling.federated.plan import Plan
from nestling.federated.weights import WeightLayout, Weights, assign, copy_of, is_lora
from nestling.models import GraftForCausalLM
from nestling.progress import silent
from nestling.training import Loop, LoopSettings
from nestling.training.metrics_log import read_log

HiddenStateCache = dict[bytes, Tensor]
"""The frozen backbone's hidden states for each example that it has read, keyed by the example's tokens."""

_MAX_CACHED_NUMBERS = 1 << 28  # 1 GiB of hidden states
_PROMPT_SAMPLE = 32
_HEAD_ROWS = 512


@dataclass(frozen=True)
class HeldOutScore:
    """The mean loss of the scored tokens, in nats, and their top-1 accuracy."""

    loss: float
    accuracy: float


def is_above_backbone(model: GraftForCausalLM) -> bool:
    """Whether only a memory after the last layer is trained, so that the backbone's outputs can be cached."""
    return model.config.has_memory and not model.config.lora_rank


class LocalTrainer:
    """Trains and scores a graft, starting from any given weights. The continuum levels are turned off."""

    def __init__(self, model: GraftForCausalLM, plan: Plan, hidden_cache: HiddenStateCache | None = None) -> None:
        self.model = model.variant(levels=())
        self.plan = plan
        self.layout = WeightLayout(model, plan)
        self.bare = bare_backbone(model, model.config.window)
        self.hidden_cache = {} if hidden_cache is None else hidden_cache
        self.cache_room = _MAX_CACHED_NUMBERS - sum(hidden.numel() for hidden in self.hidden_cache.values())
        self.trained = {name: model.get_parameter(name) for name in self.layout.trained}
        model.requires_grad_(False)
        for weight in self.trained.values():
            weight.requires_grad_(True)

    def fit(
        self,
        weights: Weights,
        examples: Sequence[SiteExample],
        round_: int,
        proximal: ProximalTerm | None = None,
        drift: DriftCorrection | None = None,
        steps: int | None = None,
    ) -> tuple[Weights, float]:
        """Train for one round, or for `steps`, from `weights`. Return the new weights and the mean training loss."""
        plan = self.plan
        assign(self.model, weights)
        memory = [weight for name, weight in self.trained.items() if not is_lora(name)]
        lora = [weight for name, weight in self.trained.items() if is_lora(name)]
        groups = [{"params": memory, "lr_share": 1.0}, {"params": lora, "lr_share": plan.lora_lr / plan.lr}]
        optimizer = torch.optim.AdamW([group for group in groups if group["params"]], weight_decay=0.0, fused=True)
        if proximal:
            proximal.attach(optimizer, self.trained)
        steps = steps or self.steps_in_a_round(len(examples))
        if drift:
            drift.attach(optimizer, self.trained, steps)
        settings = LoopSettings(
            steps=steps, accumulate=plan.batch_size, lr=plan.lr, seed=plan.seed, valid_every=steps, save_every=steps
        )
        with TemporaryDirectory() as folder:
            checkpoint = Path(folder, "state.safetensors")
            log = Path(folder, "log.jsonl")
            job = _EpochJob(self, examples, round_, self.steps_in_a_round(len(examples)))
            loop = Loop(self.model, job, settings, checkpoint, log, optimizers=[optimizer])
            loop.run(silent)
            return copy_of(self.model), fmean(record["loss"] for record in read_log(loop.log))

    def steps_in_a_round(self, examples: int) -> int:
        needed = round(self.plan.epochs * examples / self.plan.batch_size, 9)  # 0.1 * 30 is just above 3 in floats.
        return self.plan.steps or max(1, math.ceil(needed))

    @torch.no_grad()
    def score(self, weights: Weights, examples: Sequence[SiteExample]) -> HeldOutScore:
        assign(self.model, weights)
        loss = 0.0
        right = 0
        for example in examples:
            hidden, targets = self._predictions(example)
            for columns in torch.from_numpy(np.flatnonzero(example.scored[1:])).split(_HEAD_ROWS):
                logits = self._logits(hidden[columns])
                loss += float(ops.cross_entropy(logits, targets[columns]).sum())
                right += int((logits.argmax(1) == targets[columns]).sum())
        tokens = sum(int(example.scored.sum()) for example in examples)
        return HeldOutScore(loss / tokens, right / tokens)

    def loss(self, example: SiteExample, random: np.random.Generator) -> Tensor:
        """The mean loss of the scored tokens, plus `prompt_weight` times that of a sample of the prompt's tokens."""
        hidden, targets = self._predictions(example)
        scored = np.flatnonzero(example.scored[1:])
        others = np.flatnonzero(~example.scored[1:])
        others = random.permutation(others)[: _PROMPT_SAMPLE if self.plan.prompt_weight else 0]
        columns = torch.from_numpy(np.concatenate([scored, others]))
        losses = ops.cross_entropy(self._logits(hidden[columns]), targets[columns])
        answer_loss = losses[: len(scored)].mean()
        prompt_loss = self.plan.prompt_weight * losses[len(scored) :].sum() / max(1, len(others))
        return answer_loss + prompt_loss

    def _logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.model.get_output_embeddings().weight).float()

    def _predictions(self, example: SiteExample) -> tuple[Tensor, Tensor]:
        """Return the output head's inputs [T-1,D], and their target tokens [T-1]."""
        model = self.model
        ids = torch.from_numpy(example.ids).to(self.model.device, torch.long)
        if not (model.memory and is_above_backbone(model)):
            return model.hidden_states(ids[None, :-1])[0], ids[1:]
        key = example.ids.tobytes()
        hidden = self.hidden_cache.get(key)
        if hidden is None:
            with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
                hidden = self.bare.hidden_states(ids[None, :-1])
            if hidden.numel() <= self.cache_room:
                self.hidden_cache[key] = hidden
                self.cache_room -= hidden.numel()
        embeddings = model.get_output_embeddings().weight
        state = model.memory.initial_state(1, model.config.window or 0)
        change, _ = model.memory(
            hidden, ids[None, :-1], embeddings, state, None, model.config.sinks, model.config.backend
        )
        return (hidden + change)[0], ids[1:]


class _EpochJob:
    """One example for each part of a step, in an order that the seed and the round fix.

    A round of less than an epoch goes on where the round before stopped, so that every example gets its turn.
    """

    def __init__(self, trainer: LocalTrainer, examples: Sequence[SiteExample], round_: int, steps: int) -> None:
        self.trainer = trainer
        self.examples = examples
        self.seed = [trainer.plan.seed, round_]
        self.order_seed = self.seed
        self.first_step = 0
        if trainer.plan.epochs < 1:
            self.order_seed = [trainer.plan.seed, 1]
            self.first_step = (round_ - 1) * steps
        self.epoch = -1
        self.order = np.empty(0, np.int64)

    def loss(self, model: nn.Module, step: int, part: int) -> tuple[Tensor, int]:
        size = self.trainer.plan.batch_size
        epoch, place = divmod((self.first_step + step) * size + part, len(self.examples))
        if epoch != self.epoch:
            self.order = np.random.default_rng([*self.order_seed, epoch]).permutation(len(self.examples))
            self.epoch = epoch
        example = self.examples[self.order[place]]
        return self.trainer.loss(example, np.random.default_rng([*self.seed, step, part])) / size, len(example.ids)

    def release(self, part: int) -> None:
        """Each example starts from an empty memory."""

    def validate(self, model: nn.Module) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """A round that was cut short starts again."""
