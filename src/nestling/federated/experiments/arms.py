"""The methods that an experiment compares, and their training."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nestling.errors import check_choice
from nestling.federated.direct import open_sites, run_directly
from nestling.federated.learner import Passes
from nestling.federated.plan import METHODS
from nestling.federated.record import ServerFolder

POOLED = "all"
PAPER_RANK = 16
_GATE = {"memory": "mag", "window": None, "lora_rank": PAPER_RANK}


class Arm(NamedTuple):
    """A federation's `plan` and `graft`, among the `sites` "each" in one, "pooled" as one, or all "alone"."""

    plan: dict[str, Any]
    graft: dict[str, Any]
    sites: str = "each"


ARMS = {
    "fednl": Arm({}, {}),
    "central": Arm({}, {}, "pooled"),
    "alone": Arm({}, {}, "alone"),
    "fednl_lora": Arm({}, {"lora_rank": PAPER_RANK}),
    "fednl_gates": Arm({"share": "gates"}, {"lora_rank": PAPER_RANK}),
    **{method: Arm({"method": method}, {"lora_rank": PAPER_RANK}) for method in METHODS[1:]},
    "mag": Arm({}, _GATE),
    "mag_frozen_lora": Arm({}, _GATE | {"lora_rank": None}),
    "mag_alone": Arm({}, _GATE | {"memory": "mag_alone"}),
    "mag_hebbian": Arm({}, _GATE | {"memory": "mag_hebbian"}),
}
START = "start"


class Trained(NamedTuple):
    """A graft's folder. One that belongs to a single site names it as its `owner`."""

    arm: str
    folder: Path
    owner: str | None = None


def check_arms(names: list[str]) -> None:
    for name in names:
        check_choice("arm", name, (START, *ARMS))


def train_arm(
    name: str,
    model: str | os.PathLike[str],
    clients: Mapping[str, list[str]],
    valid: Mapping[str, list[str]],
    out: Path,
    graft: Mapping[str, Any],
    plan: Mapping[str, Any],
    passes: Passes,
    device: str,
) -> Iterator[Trained]:
    """Train what `out` lacks of an arm. `passes` are shared by the arms that leave the backbone as it is."""
    arm = ARMS.get(name, ARMS["fednl"])
    settings = {"lora_rank": None, "levels": (), **graft, **arm.graft}
    groups: dict[str | None, Mapping[str, list[str]]] = {None: clients}
    if arm.sites == "pooled":
        groups = {None: {POOLED: [file for files in clients.values() for file in files]}}
        valid = {POOLED: [file for files in valid.values() for file in files]}
    elif arm.sites == "alone":
        groups = {site: {site: files} for site, files in clients.items()}
    for owner, members in groups.items():
        path = out / name / (owner or "")
        if not (path / "finished").exists():
            with ServerFolder.opened(model, path, True, settings, **{**plan, **arm.plan}) as folder:
                if name == START:
                    folder.commit()
                    folder.publish()
                else:
                    run_directly(folder, open_sites(folder, members, valid, passes=passes, device=device))
            (path / "finished").touch()
        if arm.plan.get("share") == "gates" or arm.plan.get("method") == "fedala":
            yield from (Trained(name, path / "sites" / site, site) for site in members)
        else:
            yield Trained(name, path, owner)
