"""The server's folder: the federation's settings, the record of each round, and the last good weights."""

import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nestling.errors import InputError
from nestling.federated.messages import TRAIN, Terms
from nestling.federated.plan import CHANGEABLE_ON_RESUME, Plan, starting_plan
from nestling.federated.secure import policy
from nestling.federated.weights import (
    WeightLayout,
    assign,
    copy_of,
    load_tensors,
    save_tensors,
    starting_graft,
)
from nestling.models import GraftForCausalLM, load_model_tokenizer
from nestling.outputs import PAGE, check_output_folder, json_with
from nestling.records import read_record, write_record
from nestling.training.folder import RunFolder
from nestling.training.settings import flag

SITE_OUTPUTS = {"result.json": json_with("bytes_sent", "epsilon"), "site.json": json_with("base", "plan")}
"""What a site replaces in its folder, besides its graft."""

_LAST_STEP = "last_step"

logger = logging.getLogger(__name__)


@dataclass
class Exchange:
    """One request to a site and its reply, or all stages of one secure sum. `dropped` says why the site was dropped."""

    site: str
    message: str
    round: int
    bytes_down: int
    bytes_up: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    dropped: str | None = None


@dataclass
class RoundSummary:
    """A finished round. `scores` are means over the sites, and `rolled_back` says why its average was not kept."""

    round: int
    sites: int
    examples: int
    scores: dict[str, float] = field(default_factory=dict)
    rolled_back: str | None = None
    seconds: float = 0.0


@dataclass
class Federation:
    """The record of a federation so far. `rounds` is the number of finished rounds, and `summaries` describes them.

    `secure_aggregation` is true if the server has never asked for a site's update without masks.
    """

    terms: Terms
    shared_parameters: int
    rounds: int = 0
    exchanges: list[Exchange] = field(default_factory=list)
    summaries: list[RoundSummary] = field(default_factory=list)
    secure_aggregation: bool = False

    @property
    def bytes_sent(self) -> int:
        """The bytes that all sites have sent to the server."""
        return sum(exchange.bytes_up for exchange in self.exchanges)

    @property
    def bytes_received(self) -> int:
        """The bytes that all sites have received from the server."""
        return sum(exchange.bytes_down for exchange in self.exchanges)


class ServerFolder:
    """A federation on disk. A round's weights are written before the record that names them."""

    def __init__(self, path: Path, model: GraftForCausalLM, federation: Federation) -> None:
        self.path = path
        self.model = model
        self.federation = federation
        self.folder = RunFolder(path)
        self.layout = WeightLayout(model, federation.terms.plan)
        self.start = copy_of(model)

    @classmethod
    @contextmanager
    def opened(
        cls,
        source: str | os.PathLike[str],
        path: Path,
        resume: bool,
        graft: Mapping[str, Any],
        precision: str = "float32",
        /,
        **settings: Any,
    ) -> Iterator["ServerFolder"]:
        """Start a federation from the model `source`, or resume the one in `path`. Settings that are None are not
        changed.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        folder = RunFolder(path)
        check_output_folder(path, {"report.html": PAGE})
        with folder.claimed():
            if not (path / "federation.json").exists():
                folder.check_unused()
                plan = starting_plan(**given)
                model = starting_graft(source, plan, graft, precision)
                terms = Terms(uuid.uuid4().hex, model.config.base_fingerprint, model.config.settings(), plan)
                federation = Federation(terms, WeightLayout(model, plan).size)
            elif resume:
                federation = _resumed(path / "federation.json", given, graft)
                model = starting_graft(source, federation.terms.plan, federation.terms.graft, precision)
                if model.config.base_fingerprint != federation.terms.base:
                    raise InputError(f"the federation in {path} has another base model than {source}")
                assign(model, load_tensors(folder.work / "start.safetensors"))
            else:
                raise InputError(f"--out {path} already holds a federation; add --resume, or choose another folder")
            yield cls(path, model, federation)

    def settle_terms(self, sites: int, in_one_process: bool = False) -> None:
        """Decide whether this run among so many `sites` aggregates securely. Over a network, also say so."""
        federation = self.federation
        plan = federation.terms.plan
        quorum = plan.replies_needed(sites)
        obstacle = "--one-process has no server to hide from" if in_one_process else policy.obstacle(plan, sites)
        if obstacle and plan.secure_aggregation:
            raise InputError(f"--secure-aggregation cannot apply, as {obstacle}")
        federation.terms = replace(federation.terms, sites=sites, secure_aggregation=not obstacle)
        has_trained = any(exchange.message == TRAIN for exchange in federation.exchanges)
        federation.secure_aggregation = not obstacle and (federation.secure_aggregation or not has_trained)
        if not in_one_process:
            policy.announce(federation.terms)
        if not obstacle and plan.quorum and quorum < policy.threshold(sites):
            logger.warning("a secure round needs %d sites, in spite of --quorum %d", policy.threshold(sites), quorum)

    def latest(self) -> np.ndarray:
        """The shared weights after the last finished round."""
        if not self.federation.rounds:
            return self.layout.flatten(self.start)
        return self.layout.flatten(load_tensors(self._weights_of(self.federation.rounds)))

    def last_step(self) -> np.ndarray | float:
        """What the last finished round added to the shared weights, if the plan has a `server_momentum`."""
        if not (self.federation.rounds and self.federation.terms.plan.server_momentum):
            return 0.0
        return load_tensors(self._weights_of(self.federation.rounds))[_LAST_STEP].numpy()

    def commit(self, vector: np.ndarray | None = None, summary: RoundSummary | None = None) -> None:
        """Save the record. With a `vector`, first save that as the weights of one more finished round."""
        if not (self.path / "federation.json").exists():
            save_tensors(self.folder.work / "start.safetensors", self.start)
        if vector is not None:
            tensors = self.layout.unflatten(vector)
            if self.federation.terms.plan.server_momentum:
                tensors[_LAST_STEP] = torch.from_numpy(vector - self.latest())
            save_tensors(self._weights_of(self.federation.rounds + 1), tensors)
            self.federation.rounds += 1
        if summary:
            self.federation.summaries.append(summary)
        write_record(self.path / "federation.json", asdict(self.federation))
        self._weights_of(self.federation.rounds - 1).unlink(missing_ok=True)

    def publish(self) -> None:
        """Make the folder an ordinary graft, with the last good weights."""
        assign(self.model, self.start | self.layout.unflatten(self.latest()))
        self.folder.publish(self.model, load_model_tokenizer(self.model))

    def _weights_of(self, round_: int) -> Path:
        return self.folder.work / f"round-{round_}.safetensors"


def _resumed(path: Path, given: dict[str, Any], graft: Mapping[str, Any]) -> Federation:
    saved = read_record(path)
    terms = Terms.from_json(json.dumps(saved["terms"]))
    exchanges = [Exchange(**x) for x in saved["exchanges"]]
    summaries = [RoundSummary(**x) for x in saved.get("summaries", [])]
    saved.update(terms=terms, exchanges=exchanges, summaries=summaries)
    federation = Federation(**saved)
    plan = Plan.of(**asdict(terms.plan) | given)
    before = asdict(terms.plan) | terms.graft
    for name, value in json.loads(json.dumps(given | dict(graft))).items():
        if name not in CHANGEABLE_ON_RESUME and value != before.get(name):
            raise InputError(f"{flag(name)} was {before.get(name)} in this federation, and cannot change to {value}")
    if plan.rounds < federation.rounds:
        raise InputError(f"--rounds {plan.rounds} is fewer than the {federation.rounds} that are finished")
    return replace(federation, terms=replace(terms, plan=plan))
