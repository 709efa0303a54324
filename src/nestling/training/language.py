"""The language model as a job for the loop."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from nestling.data.corpus import Corpus
from nestling.data.rows import UNSCORED, Batch, Rows
from nestling.memory import Memory
from nestling.models import NestlingCache, NestlingForCausalLM
from nestling.training.checkpoint import section
from nestling.training.settings import Settings

_SPAN = 16_384
_VALID_ROW_TOKENS = 4096  # validation takes fewer rows rather than shorter streams


class LanguageJob:
    """Next-token prediction on continuous streams. Each part of a step has its own rows and its own cache."""

    def __init__(self, model: NestlingForCausalLM, corpus: Corpus, settings: Settings) -> None:
        self.corpus, self.batch_size, self.device = corpus, settings.batch_size, model.device
        # Full attention keeps every token since the last reset, so its spans stay as short as a segment.
        bounded = all(module.bounded for module in model.modules() if isinstance(module, Memory))
        layout = (settings.length, settings.block, settings.span or (_SPAN if bounded else settings.length))
        self.rows = Rows(corpus.train, settings.batch_size * settings.accumulate, *layout, seed=settings.seed)
        valid_count = min(max(len(corpus.valid.ids) // _VALID_ROW_TOKENS, 1), settings.batch_size)
        self.valid_rows = Rows(corpus.valid, valid_count, *layout, seed=0)
        self.new_cache = model.new_cache
        self.caches = [model.new_cache(settings.batch_size) for _ in range(settings.accumulate)]
        self._loaded: tuple[int, Batch] | None = None

    def loss(self, model: nn.Module, step: int, part: int) -> tuple[Tensor, int]:
        if self._loaded is None or self._loaded[0] != step:
            self._loaded = step, self.rows.batch(step)
        whole = self._loaded[1]
        batch = Batch(*(array[part * self.batch_size : (part + 1) * self.batch_size] for array in whole))
        return self._losses(model, batch, self.caches[part]).sum() / _scored(whole), _scored(batch)

    def release(self, part: int) -> None:
        self.caches[part].detach()

    def validate(self, model: nn.Module) -> dict[str, float]:
        cache, nats, tokens = self.new_cache(self.valid_rows.count), 0.0, 0
        for batch in self.valid_rows.once():
            batch.targets[batch.targets == self.corpus.valid.start_id] = UNSCORED  # a document's end has no bytes
            nats += float(self._losses(model, batch, cache).sum())
            tokens += _scored(batch)
            cache.detach()
        return {"valid_loss": nats / tokens, "valid_bits_per_byte": nats / math.log(2) / self.corpus.valid_bytes}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{part}/{name}": tensor
            for part, cache in enumerate(self.caches)
            for name, tensor in cache.state_dict().items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for part, cache in enumerate(self.caches):
            cache.load_state_dict(section(tensors, str(part)))

    def _losses(self, model: nn.Module, batch: Batch, cache: NestlingCache) -> Tensor:
        inputs, targets, resets = (torch.from_numpy(array).to(self.device) for array in batch)
        return model(inputs, targets=targets, reset=resets if batch.resets.any() else None, cache=cache).losses


def _scored(batch: Batch) -> int:
    return int((batch.targets != UNSCORED).sum())
