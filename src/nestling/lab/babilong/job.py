"""Training on BABILong, as a job for the shared loop, with a curriculum of lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from nestling import memory
from nestling.data.babi import Story
from nestling.data.corpus import Corpus
from nestling.errors import check_choice
from nestling.lab.babilong.examples import Examples, Filler
from nestling.lab.babilong.stories import TASKS, tell
from nestling.lab.babilong.vocabulary import task_words
from nestling.lab.probes import ProbeBatch
from nestling.labels import UNSCORED
from nestling.models import NestlingForCausalLM
from nestling.ops import choose_device
from nestling.progress import Progress
from nestling.training.config_file import merged
from nestling.training.curricula import LengthRange, draw_length
from nestling.training.language import new_model
from nestling.training.loop import Loop
from nestling.training.settings import ModelSettings
from nestling.training.steps import Position

SHORTEST = 64
LONGEST = 1 << 20
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "window": 256,
    # Few words are ever answers. A tied head would push the embeddings of all the others together, names included.
    "tie_word_embeddings": False,
}
# An object is found by way of its holder, which takes one layer for each step.
_TWO_STEPS = {"lr": 4e-3, "config": {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}}
# A short story is soon learned. Only long examples then show the small writes that add up over millions of tokens.
_SHORT_STORIES: dict[str, Any] = {"story_length": 256, "length": 65_536}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "qa1": {"steps": 3000, "long_share": 0.5, "config": {"num_attention_heads": 1}} | _SHORT_STORIES,
    "qa2": {"steps": 20_000} | _TWO_STEPS,
    "qa3": {"steps": 10_000} | _TWO_STEPS,
    "qa4": {
        "steps": 7000,
        "long_share": 0.2,
        "story_length": 128,
        "length": 65_536,
        "config": {"num_hidden_layers": 2},
    },
    "qa5": {"steps": 4000} | _SHORT_STORIES,
}
CONV_SIZE = 8
"""One write has to see a fact's name and its place, which span six tokens in "Mary went back to the kitchen"."""

# A fact is told once, so one write has to store it. The curriculum starts short, where strong writes are safe.
_STRONG_WRITES: dict[str, dict[str, Any]] = {"hope": {"start_rates": [0.5, 0.1]}, "titans": {"max_rate": 1.0}}
_MAMBA_FORGETTING = 1e-3  # Mamba-2 can replace a fact only by forgetting it.
_FEW_FACTS_LENGTH = 128
_SHORTEST_LATE_LENGTH = 256
_EXPLODED_NORM = 1000  # The usual norm is between 1 and 10.
_DECOYS = 50_000
_DECOY_STORIES = 200
_VALID_STORIES = 64
_SHORTEST_VALID = 512  # Every task's whole story fits in this.
_SCORED_ROWS = 8
_SEGMENT = 1024


@dataclass(frozen=True, kw_only=True)
class BabilongSettings(ModelSettings):
    """The settings of a run on BABILong. docs/lab.md describes each."""

    task: str = "qa1"
    levels: tuple[int, ...] = ()
    vocab_size: int = 512
    length: int = 16_384
    story_length: int = 1024
    long_share: float = 0.3
    batch_tokens: int = 1024
    batch_size: int = 1
    forgetting: float = 1e-7
    lookalikes: float = 0.5
    decoys: float = 0.5
    lr: float = 7e-3
    warmup: float = 0.02
    decay: float = 0.3
    weight_decay: float = 0.0
    precision: str = "float32"
    valid_every: int = 100_000
    save_every: int = 500

    @classmethod
    def of(cls, **options: Any) -> "BabilongSettings":
        """The task's defaults, changed by `options`."""
        task = options.get("task", cls.task)
        check_choice("--task", task, TASKS)
        budget = {"steps": None} if "minutes" in options else {}
        decay = {"forgetting": _MAMBA_FORGETTING} if options.get("mixer") == "mamba2" else {}
        settings = cls(**merged(TASK_DEFAULTS[task] | budget | decay, options))
        defaults = SHAPE | {"mixer_options": _mixer_options(settings.mixer)}
        return replace(settings, config=merged(defaults, settings.config))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("--task", self.task, TASKS)
        self._check_between("length", SHORTEST, LONGEST)
        self._check_between("story_length", _FEW_FACTS_LENGTH, LONGEST)
        self._check_between("long_share", 0, 1)
        self._check_between("batch_tokens", 1, LONGEST)
        self._check_between("batch_size", 1, LONGEST)
        self._check_positive("forgetting")
        self._check_between("forgetting", 0, 0.5)
        self._check_between("lookalikes", 0, 1)
        self._check_between("decoys", 0, 1)

    def curriculum(self) -> list[LengthRange]:
        """First a few facts, then whole stories, and only then long gaps between the facts.

        Short examples never stop, because they teach the task at far less cost.
        """
        few_facts = min(_FEW_FACTS_LENGTH, self.length)
        story = min(self.story_length, self.length)
        part_of_story = max(story // 4, SHORTEST)
        short_share = 1 - self.long_share
        return [
            LengthRange(short_share / 7, SHORTEST, few_facts),
            LengthRange(short_share / 2, part_of_story, story),
            LengthRange(short_share, part_of_story, story),
            LengthRange(1 - self.long_share / 2, min(_SHORTEST_LATE_LENGTH, self.length), self.length),
        ]

    def rows(self, length: int) -> int:
        """The rows of a batch, which are more while they are short."""
        return max(self.batch_size, self.batch_tokens // length)


def _mixer_options(mixer: str | Sequence[str]) -> dict[str, Any]:
    """The options that differ from each memory's defaults. Every convolution gets `CONV_SIZE`."""
    if not isinstance(mixer, str):
        return {name: _mixer_options(name) for name in mixer}
    has_convolution = mixer in memory.names() and "conv_size" in memory.option_names(mixer)
    return _STRONG_WRITES.get(mixer, {}) | ({"conv_size": CONV_SIZE} if has_convolution else {})


class BabilongJob:
    """Each row is one story, read from an empty memory. The loss is that of the answers alone."""

    def __init__(self, model: nn.Module, corpus: Corpus, settings: BabilongSettings) -> None:
        self.weights = list(model.parameters())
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
        """Drop a gradient that has exploded, as Hope's can along a long example. Its direction is noise."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if not nn.utils.get_total_norm(gradients) < _EXPLODED_NORM:
            for gradient in gradients:
                gradient.zero_()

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
    for block in model.layers:
        cast(memory.Memory, block.mixer).start_decay(settings.forgetting)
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
    return Loop(model, BabilongJob(model, corpus, settings), settings, checkpoint, log).run(progress)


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
