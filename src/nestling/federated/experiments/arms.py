"""The methods that an experiment compares, and the settings that each is tried with."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from nestling.errors import InputError, check_choice
from nestling.federated.plan import METHODS, SERVER_MOMENTUM, SHORT_ROUNDS, Plan

PAPER_RANK = 16
BASELINES = METHODS[1:]
BEFORE_AVERAGING = "mag, before averaging"
ROUND_PARTS = "round_parts"
"""A setting of arms only: each round is split into so many shorter ones, which do as much work together."""

_EVERY_ARM = "all"
_MOST_TRIALS = 100
_LORA = {"lora_rank": PAPER_RANK}
_GATE = {"memory": "mag", "window": None, **_LORA}
_SHORT_ROUNDS = {ROUND_PARTS: SHORT_ROUNDS}
_DEFAULT = _SHORT_ROUNDS | {"server_momentum": SERVER_MOMENTUM}

Grid = dict[str, list[Any]]
"""The values to try for each setting."""


class FederatedArm(NamedTuple):
    """Changes to a federation's `plan` and `graft`.

    `sites` is "each" for one federation of all clients, "pooled" for centralised training, "alone" for a separate
    run for each client, or "none" for no training. `local_row` names a further row of the report, which tests each
    site's weights from before the last averaging.
    """

    plan: dict[str, Any]
    graft: dict[str, Any]
    sites: str = "each"
    local_row: str | None = None


ARMS = {
    "start": FederatedArm({}, {}, "none"),
    "backbone": FederatedArm({"method": "fedavg"}, _LORA, "none"),  # An untrained LoRA changes nothing.
    "fednl": FederatedArm(_DEFAULT, {}),
    "central": FederatedArm({}, {}, "pooled"),
    "alone": FederatedArm({}, {}, "alone"),
    "fednl_plain": FederatedArm({}, {}),
    "fednl_short": FederatedArm(_SHORT_ROUNDS, {}),
    "fednl_server_lr": FederatedArm({"server_lr": 2.0}, {}),
    "fednl_drift": FederatedArm(_SHORT_ROUNDS | {"drift_correction": True}, {}),
    "fednl_personal": FederatedArm(_DEFAULT | {"personal_steps": 15}, {}),
    "fednl_lora": FederatedArm(_DEFAULT, _LORA),
    "fednl_gates": FederatedArm(_DEFAULT | {"share": "gates"}, _LORA),
    **{method: FederatedArm({"method": method}, _LORA) for method in BASELINES},
    "mag": FederatedArm({}, _GATE, local_row=BEFORE_AVERAGING),
    "mag_frozen_lora": FederatedArm({}, _GATE | {"lora_rank": None}),
    "mag_alone": FederatedArm({}, _GATE | {"memory": "mag_alone"}),
    "mag_hebbian": FederatedArm({}, _GATE | {"memory": "mag_hebbian"}),
}


def arm_grids(arms: list[str], tune: Mapping[str, Any], plan: Mapping[str, Any]) -> dict[str, Grid]:
    """Return each arm's grid. `tune` has a grid for "all" arms, and for single ones what to add to it or replace."""
    for name in arms:
        check_choice("arm", name, ARMS)
    for name, grid in tune.items():
        check_choice("arm under tune", name, (_EVERY_ARM, *ARMS))
        if not isinstance(grid, dict) or not all(isinstance(values, list) and values for values in grid.values()):
            raise InputError(f"tune.{name} must list the values of each setting, as in tune.{name}.lr=[0.003,0.01]")
    grids = {}
    for name in arms:
        grid = {} if ARMS[name].sites == "none" else tune.get(_EVERY_ARM, {}) | tune.get(name, {})
        if math.prod(map(len, grid.values())) > _MOST_TRIALS:
            raise InputError(f"the grid of {name} has more than {_MOST_TRIALS} trials")
        for point in grid_points(grid):
            trial_plan(name, plan, point)  # A mistake is reported now, and not hours into the run.
        grids[name] = grid
    return grids


def grid_points(grid: Grid) -> list[dict[str, Any]]:
    """Every combination of a grid's values. An empty grid has one, which changes nothing."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def edges(grid: Grid, point: Mapping[str, Any]) -> list[str]:
    """The settings for which `point` has the lowest or the highest of several numbers."""
    numeric = {name: values for name, values in grid.items() if all(type(x) in (int, float) for x in values)}
    return [name for name, values in numeric.items() if len(values) > 1 and point[name] in (min(values), max(values))]


def trial_plan(arm: str, plan: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """The experiment's `plan`, changed first by the arm and then by a `point` of its grid."""
    settings = {**plan, **ARMS[arm].plan, **point}
    parts = settings.pop(ROUND_PARTS, 1)
    if type(parts) is not int or parts < 1:
        raise InputError(f"{ROUND_PARTS} must be a whole number from 1, not {parts!r}")
    whole = Plan.of(**settings)
    if parts > 1:
        settings["rounds"] = whole.rounds * parts
        settings["epochs"] = whole.epochs / parts
        settings["steps"] = whole.steps and math.ceil(whole.steps / parts)
        Plan.of(**settings)
    elif ARMS[arm].sites in ("pooled", "alone"):  # With nothing to average, rounds would only restart the optimiser.
        settings["rounds"] = 1
        settings["epochs"] = whole.epochs * whole.rounds
        settings["steps"] = whole.steps and whole.steps * whole.rounds
    return settings
