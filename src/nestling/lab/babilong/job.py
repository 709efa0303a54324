"""Training on BABILong, as a job for the shared loop, with a curriculum of lengths."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from nestling import memory
from nestling.data.babi import Story
from nestling.data.corpus import Corpus
from nestling.lab.babilong.examples import Examples, Filler
from nestling.lab.babilong.settings import BabilongSettings
from nestling.lab.babilong.stories import tell
from nestling.lab.babilong.vocabulary import task_words
from nestling.lab.probes import ProbeBatch
from nestling.labels import UNSCORED
from nestling.models import NestlingForCausalLM
from nestling.ops import choose_device
from nestling.progress import Progress
from nestling.training.curricula import draw_length
from nestling.training.language import new_model
from nestling.training.loop import Loop
from nestling.training.steps import Position

_EXPLODED_NORM = 1000  # The usual norm is between 1 and 10, but Hope's gradient can explode along a long example.
_DECOYS = 50_000
_DECOY_STORIES = 200
_VALID_STORIES = 64
_SHORTEST_VALID = 512  # Every task's whole story fits in this.
_SCORED_ROWS = 8
_SEGMENT = 1024


class BabilongJob:
    """Each row is one story, read from an empty memory. The loss is that of the answers alone."""

    def __init__(self, corpus: Corpus, settings: BabilongSettings) -> None:
        tokenizer = corpus.tokenizer
        self.settings = settings
        self.curriculum = settings.curriculum()
        self.share = 0.0
        self.examples = _training_examples(corpus, settings)
        self.valid_examples = Examples(tokenizer, Filler(corpus.valid.ids, tokenizer))
        self.latest: dict[str, Tensor] = {}

    def reach(self, share: float) -> None:
        self.share = share

    def loss(self, model: nn.Module, step: int, part: int) -> tuple[Tensor, int]:
        settings = self.settings
        length = draw_length(self.curriculum, self.share, np.random.default_rng([settings.seed, step]))
        batch = self.examples.generated(settings.task, settings.rows(length), length, [settings.seed, step, part, 1])
        logits, targets = _answers(cast(NestlingForCausalLM, model), batch)
        accuracy = (logits.argmax(1) == targets).float().mean()
        self.latest = {"length": torch.tensor(length), "accuracy": accuracy}
        return F.cross_entropy(logits, targets) / settings.accumulate, batch.inputs.size

    def release(self, part: int) -> None:
        """Examples are independent, so there is no state to detach."""

    def counts(self) -> dict[str, Tensor]:
        return self.latest

    def validate(self, model: nn.Module) -> dict[str, float]:
        """Accuracy on other generated stories, in the held-out text, at the longest length of the curriculum."""
        length = max(self.settings.length, _SHORTEST_VALID)
        stories = _valid_stories(self.settings.task)
        return {
            "valid_accuracy": final_accuracy(cast(NestlingForCausalLM, model), self.valid_examples, stories, length)
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """A step's examples follow from its number, so there is nothing to load."""


def new_babilong_model(settings: BabilongSettings, tokenizer: PreTrainedTokenizerBase) -> NestlingForCausalLM:
    """An untrained model whose memories start by forgetting next to nothing."""
    model = new_model(settings, tokenizer)
    # At the high rate of these runs, embeddings of the usual size would be overwritten within a few steps.
    nn.init.normal_(model.embed_tokens.weight)
    for mixer, block in zip(model.config.mixers(), model.layers, strict=True):
        cast(memory.Memory, block.mixer).start_decay(settings.forgetting_of(mixer))
    return model


def fit_babilong(
    model: NestlingForCausalLM,
    corpus: Corpus,
    settings: BabilongSettings,
    checkpoint: Path,
    log: Path,
    progress: Progress,
) -> Position:
    """Train `model` in place, resuming from `checkpoint` if that exists."""
    model.to(choose_device(settings.device))
    job = BabilongJob(corpus, settings)
    return Loop(model, job, settings, checkpoint, log, exploded_norm=_EXPLODED_NORM).run(progress)


@torch.no_grad()
def final_accuracy(model: NestlingForCausalLM, examples: Examples, stories: Sequence[Story], length: int) -> float:
    """The share of `stories` whose answer is the likeliest token after `length` tokens of facts and filler."""
    rows = _SCORED_ROWS if model.bounded else 1
    right = 0
    for first in range(0, len(stories), rows):
        batch = examples.final_questions(stories[first : first + rows], length, [first])
        inputs, targets = (torch.from_numpy(array).to(model.device) for array in batch)
        cache = model.new_cache(len(inputs))
        for segment in inputs.split(_SEGMENT, 1):
            hidden = model.hidden_states(segment, cache)
        right += int((model.lm_head(hidden[:, -1]).argmax(1) == targets[:, -1]).sum())
    return right / len(stories)


def _answers(model: NestlingForCausalLM, batch: ProbeBatch) -> tuple[Tensor, Tensor]:
    """Return the logits and the target of each question. The head runs nowhere else."""
    inputs, targets = (torch.from_numpy(array).to(model.device) for array in batch)
    asked = targets != UNSCORED
    return model.lm_head(model.hidden_states(inputs)[asked]), targets[asked]


def _training_examples(corpus: Corpus, settings: BabilongSettings) -> Examples:
    examples = Examples(corpus.tokenizer, Filler(corpus.train.ids, corpus.tokenizer))
    words = examples.encode(" ".join(task_words(settings.task)))
    random = Random("decoys")
    facts = [event.fact for _ in range(_DECOY_STORIES) for event in tell(settings.task, random)]
    examples.filler.favour_lookalikes(words, settings.lookalikes)
    originals = [examples.encode(fact) for fact in random.choices(facts, k=_DECOYS)]
    examples.filler.add_decoys(originals, words, settings.decoys)
    return examples


def _valid_stories(task: str) -> list[Story]:
    random = Random("validation")
    stories: list[Story] = []
    while len(stories) < _VALID_STORIES:
        events = list(tell(task, random))
        if events[-1].questions:
            stories.append(Story([event.fact for event in events], *random.choice(events[-1].questions)))
    return stories
