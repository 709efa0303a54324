"""One site of a federation: its examples, what it keeps between rounds, and its result."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nestling.errors import InputError
from nestling.federated.baselines import ProximalTerm, blend_locally
from nestling.federated.drift import DriftCorrection
from nestling.federated.examples import ExampleSplit, read_examples
from nestling.federated.local_training import HeldOutScore, HiddenStateCache, LocalTrainer
from nestling.federated.messages import EXAMPLES, WORST_LOSS, Refusal, Terms, digest
from nestling.federated.plan import LONGEST_EXAMPLE
from nestling.federated.privacy import Privacy
from nestling.federated.weights import Weights, assign, load_tensors, save_tensors
from nestling.files import write_json
from nestling.models import GraftForCausalLM, load_model_tokenizer
from nestling.training.folder import RunFolder

_SHORTEST_PIECE = 256
_IMPORTANCE = "importance/"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteResult:
    """Held-out scores of the starting graft, of the site's own training alone, and of the federation's."""

    examples: int
    held_out: int
    start: HeldOutScore
    alone: HeldOutScore | None
    federated: HeldOutScore
    bytes_sent: int
    epsilon: float | None
    secure_aggregation: bool = False

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "SiteResult":
        """The inverse of `asdict`."""
        scores: dict[str, Any] = {
            name: HeldOutScore(**saved[name]) for name in ("start", "alone", "federated") if saved[name]
        }
        return cls(**saved | scores)


@dataclass
class _Received:
    """The `weights` that a site starts a round from, given the server's. `score` is filled in when it is needed."""

    round: int
    digest: str
    weights: Weights
    score: HeldOutScore | None = None


@dataclass
class Site:
    """`base` is the site's own copy of the backbone. Only what `train`, `check` and `finish` return may leave it."""

    base: GraftForCausalLM
    files: Sequence[str]
    path: Path
    valid: Sequence[str] = ()
    privacy: Privacy | None = None
    hidden_cache: HiddenStateCache = field(default_factory=dict)
    final: HeldOutScore | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.folder = RunFolder(self.path)
        self.tokenizer = load_model_tokenizer(self.base)
        self.terms_file = self.path / "site.json"
        self.log = self.path / "sent.jsonl"
        self.terms: Terms | None = None
        if not self.terms_file.exists():
            self.folder.check_unused()
        # Reading the files now reports their faults before the server is contacted.
        self.examples = self._read(_SHORTEST_PIECE)
        self._length = _SHORTEST_PIECE

    def join(self, terms: Terms, start: Weights) -> None:
        """Accept the server's settings and the weights of round 0."""
        if terms.base != self.base.config.base_fingerprint:
            raise Refusal("the federation trains on another base model than this site's", "it has another base model")
        if self.terms_file.exists() and Terms.from_json(self.terms_file.read_text()).name != terms.name:
            raise InputError(f"{self.path} holds the work of another federation; choose another folder")
        own = {"backend": self.base.config.backend}
        self.model = self.base.variant(memory=None).variant(**terms.graft | own)
        assign(self.model, start)
        length = piece_length(terms, self.model)
        if length != self._length:
            self.examples = self._read(length)
            self._length = length
        self.trainer = LocalTrainer(self.model, terms.plan, self.hidden_cache)
        self.terms = terms
        self.start = start
        self._received: _Received | None = None
        longest = max(len(example.ids) for example in self.examples.train)
        if self.model.memory and longest <= (self.model.config.window or 0) + self.model.config.sinks:
            logger.warning("no example of %s is longer than the window, so none trains the memory", self.files[0])
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.terms_file, asdict(terms))

    def train(self, round_: int, received: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Train one round from the `received` weights. Return the update, and the metrics to send with it."""
        trainer = self.trainer
        kept = self._kept_before(round_)
        start = self._receive(round_, received)
        weights = start.weights
        importance = {name: kept.get(_IMPORTANCE + name, torch.zeros(())) for name in trainer.trained}
        proximal = self._proximal_term(weights, importance)
        drift = None
        if trainer.plan.drift_correction:
            drift = DriftCorrection({name: weights[name] for name in trainer.layout.shared}, kept, round_)
        trained, loss = trainer.fit(weights, self.examples.train, round_, proximal, drift)

        local_state = {name: trained[name] for name in trainer.trained}
        if drift:
            local_state |= drift.state()
        if proximal and trainer.plan.method == "fedssi":
            for name, gained in proximal.importance(trained).items():
                local_state[_IMPORTANCE + name] = importance[name] + gained
        save_tensors(local_weights_file(self.path, round_), local_state)
        for _, old in self._kept_files(round_)[:-1]:  # The server may ask for this round again, but for no earlier one.
            old.unlink()

        metrics = {"train-loss": loss}
        if not self.privacy:
            metrics |= _named("received", self._score(start))
            metrics |= _named("local", trainer.score(trained, self.examples.valid))
        return trainer.layout.flatten(trained), self._to_send(metrics)

    def check(self, round_: int, average: np.ndarray) -> dict[str, float]:
        """Score the average of `round_`, so that the server can decide whether to keep it."""
        if self.privacy:
            raise Refusal("a site with --epsilon sends no scores", "it sends no scores")
        score = self._score(self._receive(round_ + 1, average))
        return _named("averaged", score if score.loss < WORST_LOSS else HeldOutScore(WORST_LOSS, 0.0))

    def _proximal_term(self, start: Weights, importance: Weights) -> ProximalTerm | None:
        """FedProx penalises every weight's change equally, and FedSSI in proportion to its importance."""
        plan = self.trainer.plan
        if plan.method == "fedprox":
            return ProximalTerm(start, {name: plan.penalty * torch.ones(()) for name in importance})
        if plan.method == "fedssi":
            return ProximalTerm(start, {name: plan.penalty * scale for name, scale in importance.items()})
        return None

    def finish(self, round_: int, received: np.ndarray) -> dict[str, float]:
        """Save the federation's result after `round_` as this site's graft, and score it.

        The plan's `personal_steps` come first. What they give, and its score, stay at the site.
        """
        result = self._receive(round_ + 1, received)
        score = self._score(result)
        weights = result.weights
        own_score = score
        steps = self.trainer.plan.personal_steps
        if steps:
            weights, _ = self.trainer.fit(weights, self.examples.train, round_ + 1, steps=steps)
            own_score = self.trainer.score(weights, self.examples.valid)
        assign(self.model, weights)
        self.folder.open_work()
        self.folder.publish(self.model, self.tokenizer)
        self.final = own_score
        return self._to_send(_named("received", score))

    def train_alone(self) -> Weights:
        """The weights that as many steps give on this site's examples only, in one run of the optimiser."""
        steps = self.trainer.plan.rounds * self.trainer.steps_in_a_round(len(self.examples.train))
        return self.trainer.fit(self.start, self.examples.train, 1, steps=steps)[0]

    def conclude(self, alone: bool = True) -> SiteResult:
        """Compare the federation's result with training alone. This stays at the site."""
        assert self.final, "the federation has not finished"
        train, valid = self.examples
        sent = self.sent()
        updates = [entry for entry in sent if entry.get("sha256")]
        result = SiteResult(
            examples=len(train),
            held_out=len(valid),
            start=self.trainer.score(self.start, valid),
            alone=self.trainer.score(self.train_alone(), valid) if alone else None,
            federated=self.final,
            bytes_sent=sum(entry["bytes"] for entry in sent),
            epsilon=self.privacy.epsilon_of(self.spent()) if self.privacy else None,
            secure_aggregation=bool(updates) and all("stage" in entry for entry in updates),
        )
        write_json(self.path / "result.json", asdict(result))
        return result

    def sent(self) -> list[dict[str, Any]]:
        """The log of all that this site has sent."""
        return [json.loads(line) for line in self.log.read_bytes().splitlines()] if self.log.exists() else []

    def spent(self) -> float:
        """Return the privacy budget spent by the distinct updates. An update without noise counts as infinite."""
        updates = {entry["sha256"]: entry["spending"] or np.inf for entry in self.sent() if entry.get("sha256")}
        return sum(updates.values())

    def _read(self, length: int) -> ExampleSplit:
        return read_examples(self.files, self.valid, self.tokenizer, length)

    def _kept_files(self, round_: int) -> list[tuple[int, Path]]:
        """List the saved local weights of the rounds before `round_`, oldest first."""
        files = sorted((int(file.stem), file) for file in self.folder.work.glob("[0-9]*.safetensors"))
        return [(number, file) for number, file in files if number < round_]

    def _kept_before(self, round_: int) -> Weights:
        files = self._kept_files(round_)
        return load_tensors(files[-1][1]) if files else {}

    def _receive(self, round_: int, vector: np.ndarray) -> _Received:
        """The start of `round_`. It is usually the average that was just checked, and is not worked out again."""
        name = digest(vector)
        last = self._received
        if last is None or (last.round, last.digest) != (round_, name):
            last = _Received(round_, name, self._combined(vector, self._kept_before(round_), round_))
            self._received = last
        return last

    def _score(self, received: _Received) -> HeldOutScore:
        if received.score is None:
            received.score = self.trainer.score(received.weights, self.examples.valid)
        return received.score

    def _combined(self, received: np.ndarray, kept: Mapping[str, torch.Tensor], round_: int) -> Weights:
        """Combine the server's shared weights with the site's own weights, which are not shared."""
        trainer = self.trainer
        examples = self.examples.train
        shared = trainer.layout.unflatten(received)
        local = {name: kept[name] for name in trainer.trained if kept}
        if trainer.plan.method == "fedala" and local:
            assign(self.model, self.start)
            random = np.random.default_rng([trainer.plan.seed, round_])
            shared = blend_locally(
                local, shared, trainer.trained, lambda _: trainer.loss(examples[random.integers(len(examples))], random)
            )
        return self.start | local | shared

    def _to_send(self, scores: dict[str, float]) -> dict[str, float]:
        """Scores carry no noise, so a site with differential privacy does not send them."""
        return {EXAMPLES: len(self.examples.train)} | ({} if self.privacy else scores)


def local_weights_file(site_folder: Path, round_: int) -> Path:
    """Where a site keeps the weights that it trained in a round, as they were before averaging."""
    return RunFolder(site_folder).work / f"{round_}.safetensors"


def piece_length(terms: Terms, model: GraftForCausalLM) -> int:
    """By default a piece of text is two windows long, so that half of it reaches the memory."""
    return terms.plan.length or min(max(_SHORTEST_PIECE, 2 * (model.config.window or 0)), LONGEST_EXAMPLE)


def _named(prefix: str, score: HeldOutScore) -> dict[str, float]:
    return {f"{prefix}-loss": score.loss, f"{prefix}-accuracy": score.accuracy}
