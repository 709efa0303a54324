"""Training an arm at each point of its grid, and choosing among the trials by the sites' held-out loss."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from nestling.errors import RunFailed
from nestling.federated.direct import open_sites, run_directly
from nestling.federated.experiments.arms import ARMS, Grid, edges, grid_points, trial_plan
from nestling.federated.experiments.results import ArmTrial
from nestling.federated.local_training import HiddenStateCache
from nestling.federated.plan import Plan
from nestling.federated.record import ServerFolder
from nestling.federated.site import Site, local_weights_file
from nestling.federated.weights import copy_of
from nestling.records import read_record, write_record

POOLED = "all"

SiteFiles = dict[str, list[str]]

logger = logging.getLogger(__name__)


class TrainedGraft(NamedTuple):
    """The folder of a trained graft. `owner` names its site, if it belongs to a single one.

    The file `local_weights` holds that site's weights from before the last averaging, to be tested in their place.
    """

    arm: str
    folder: Path
    owner: str | None = None
    local_weights: Path | None = None


@dataclass
class ArmTuner:
    """Trains arms from `model` in folders under `out`. A finished federation or round is never trained again."""

    model: str | os.PathLike[str]
    clients: SiteFiles
    valid: SiteFiles
    out: Path
    graft: Mapping[str, Any]
    plan: Mapping[str, Any]
    device: str
    precision: str
    hidden_cache: HiddenStateCache = field(default_factory=dict)  # for the arms that leave the backbone unchanged

    def tune(
        self, arm: str, grid: Grid, progress: Callable[[float], None]
    ) -> tuple[list[ArmTrial], list[TrainedGraft]]:
        """Return all of an arm's trials, and the grafts of the best. A trial that diverges does not stop the others."""
        points = grid_points(grid)
        trials = []
        failures = []
        for number, point in enumerate(points):
            progress(number / len(points))
            try:
                trials.append(self._run_trial(arm, point))
            except RunFailed as failure:
                logger.warning("%s failed with %s", arm, json.dumps(point))
                failures.append(failure)
                trials.append(ArmTrial(arm, point))
        if len(failures) == len(points):
            raise failures[0]
        best = min(trials, key=lambda trial: math.inf if trial.loss is None else trial.loss)
        chosen = replace(best, is_chosen=True, edges=edges(grid, best.settings))
        return [chosen if trial is best else trial for trial in trials], self._grafts(arm, best.settings)

    def _run_trial(self, arm: str, point: dict[str, Any]) -> ArmTrial:
        losses = []
        rolled_back = 0
        for owner, (clients, valid) in self._federations(arm).items():
            path = self._folder(arm, point, owner)
            if not (path / "finished.json").exists():
                write_record(path / "finished.json", self._federate(arm, point, path, clients, valid))
            outcome = read_record(path / "finished.json")
            losses += outcome["losses"]
            rolled_back += outcome["rolled_back"]
        return ArmTrial(arm, point, fmean(losses) if losses else None, rolled_back)

    def _federate(
        self, arm: str, point: Mapping[str, Any], path: Path, clients: SiteFiles, valid: SiteFiles
    ) -> dict[str, Any]:
        """Run or resume one federation. Return the final loss on each held-out row, and the rounds rolled back."""
        graft = {"lora_rank": None, "levels": (), **self.graft, **ARMS[arm].graft}
        plan = trial_plan(arm, self.plan, point)
        with ServerFolder.opened(self.model, path, True, graft, self.precision, **plan) as folder:
            if ARMS[arm].sites == "none":
                folder.commit()
                folder.publish()
                return {"losses": [], "rolled_back": 0}
            sites = open_sites(folder, clients, valid, hidden_cache=self.hidden_cache, device=self.device)
            run_directly(folder, sites)
        losses = [loss for site in sites.values() for loss in _held_out_losses(site)]
        if not all(map(math.isfinite, losses)):
            raise RunFailed(f"a site of {arm} has no result; see {path / 'report.html'}")
        return {"losses": losses, "rolled_back": sum(bool(one.rolled_back) for one in folder.federation.summaries)}

    def _federations(self, arm: str) -> dict[str | None, tuple[SiteFiles, SiteFiles]]:
        """The training and held-out files of each federation that an arm runs, by the site that owns its result."""
        match ARMS[arm].sites:
            case "pooled":
                return {None: (_pooled(self.clients), _pooled(self.valid))}
            case "alone":
                return {site: ({site: files}, self.valid) for site, files in self.clients.items()}
        return {None: (self.clients, self.valid)}

    def _folder(self, arm: str, point: Mapping[str, Any], owner: str | None) -> Path:
        """Named after the trial's whole plan, so that a grid can be widened without losing the trials that it had."""
        return self.out / f"{arm}-{short_digest(trial_plan(arm, self.plan, point))}" / (owner or "")

    def _grafts(self, arm: str, point: Mapping[str, Any]) -> list[TrainedGraft]:
        plan = Plan.of(**trial_plan(arm, self.plan, point))
        is_personal = plan.personal_steps or plan.share == "gates" or plan.method == "fedala"
        site_folders = {site: self._folder(arm, point, None) / "sites" / site for site in self.clients}
        if is_personal and ARMS[arm].sites == "each":
            grafts = [TrainedGraft(arm, folder, site) for site, folder in site_folders.items()]
        else:
            grafts = [TrainedGraft(arm, self._folder(arm, point, owner), owner) for owner in self._federations(arm)]
        local_row = ARMS[arm].local_row
        if local_row:
            for site, folder in site_folders.items():
                grafts.append(TrainedGraft(local_row, folder, site, local_weights_file(folder, plan.rounds)))
        return grafts


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _held_out_losses(site: Site) -> list[float]:
    """The loss of a site's graft on each held-out row. Rows count equally, whether or not the sites are pooled."""
    if not site.final:
        return [math.nan]
    weights = copy_of(site.model)
    return [site.trainer.score(weights, [example]).loss for example in site.examples.valid]


def _pooled(files: SiteFiles) -> SiteFiles:
    return {POOLED: [file for own in files.values() for file in own]}
