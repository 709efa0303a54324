"""What the server decides for a federation, and tells every site."""

from dataclasses import dataclass, fields, replace
from typing import Any

from nestling.errors import InputError, check_choice
from nestling.training.config_file import check_keys, check_types
from nestling.training.settings import flag

METHODS = ("fednl", "fedavg", "fedprox", "ffa_lora", "fedssi", "fedala")
STRATEGIES = ("mean", "median", "trimmed_mean", "krum", "multikrum", "bulyan")
LONGEST_EXAMPLE = 1 << 15
CHANGEABLE_ON_RESUME = ("rounds", "quorum", "timeout", "wait", "max_examples", "max_loss_rise", "secure_aggregation")
SHORT_ROUNDS = 10
"""By default, each of two epochs is split into so many rounds. docs/results.md has the measurements behind this."""
SERVER_MOMENTUM = 0.7

_SCHEDULE = {"rounds", "steps", "epochs"}
_RANGES = {
    **dict.fromkeys(("rounds", "batch_size", "quorum"), (1, 10_000)),
    **dict.fromkeys(("lr", "lora_lr"), (1e-9, 10)),
    **dict.fromkeys(("prompt_weight", "penalty", "faulty", "max_loss_rise"), (0, 1000)),
    **dict.fromkeys(("timeout", "wait"), (1, 12 * 3600)),  # Flower's messages expire after 12 hours.
    **{"steps": (1, 10**7), "length": (2, LONGEST_EXAMPLE), "seed": (0, 2**32 - 1), "max_examples": (1, 10**12)},
    **{"epochs": (1e-4, 10_000), "server_lr": (1e-3, 100), "server_momentum": (0, 0.99), "personal_steps": (0, 10**7)},
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings that the server chooses for a federation. docs/federating.md describes each."""

    rounds: int = 2
    method: str = "fednl"
    share: str = "all"
    steps: int | None = None
    epochs: float = 1
    batch_size: int = 1
    length: int | None = None
    lr: float = 3e-3
    lora_lr: float = 3e-4
    prompt_weight: float = 0.0
    penalty: float = 0.01
    seed: int = 0
    strategy: str = "mean"
    faulty: int = 1
    quorum: int | None = None
    timeout: float = 3600.0
    wait: float = 600.0
    max_examples: int = 1_000_000
    max_loss_rise: float = 0.7
    secure_aggregation: bool | None = None
    server_lr: float = 1.0
    server_momentum: float = 0.0
    drift_correction: bool = False
    personal_steps: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InputError(f"{flag(name)} must be between {low:,} and {high:,}, not {value}")
        for name, choices in (("method", METHODS), ("share", ("all", "gates")), ("strategy", STRATEGIES)):
            check_choice(flag(name), getattr(self, name), choices)
        if self.share == "gates" and self.method != "fednl":
            raise InputError(f"--share gates cannot go with --method {self.method}, which has no gates")
        if self.drift_correction and (self.server_lr, self.server_momentum, self.strategy) != (1, 0, "mean"):
            raise InputError("drift_correction needs the plain mean: no server_lr, server_momentum or --strategy")

    @classmethod
    def of(cls, **settings: Any) -> "Plan":
        """Create a plan from settings by name. A setting that is None takes its default."""
        check_keys(settings, [one.name for one in fields(cls)], "a federation")
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def replies_needed(self, sites: int) -> int:
        """The quorum among so many sites: by default a majority, or what the strategy needs."""
        spare = {"trimmed_mean": (2, 1), "krum": (2, 3), "multikrum": (2, 3), "bulyan": (4, 3)}
        for_each, more = spare.get(self.strategy, (0, 1))
        least = for_each * self.faulty + more
        if least > (self.quorum or sites):
            raise InputError(f"--strategy {self.strategy} with --faulty {self.faulty} needs a quorum of {least} sites")
        if (self.quorum or 0) > sites:
            raise InputError(f"--quorum {self.quorum} is more than the {sites} sites")
        return self.quorum or max(least, sites // 2 + 1)


def starting_plan(**settings: Any) -> Plan:
    """The plan of a new federation. If `settings` leave its schedule open, it has many short rounds.

    An average of long rounds dilutes what each site learned, and the server's momentum makes up for what is left
    of that. The baselines stay as their papers have them.
    """
    plan = Plan.of(**settings)
    given = {name for name, value in settings.items() if value is not None}
    if given & _SCHEDULE or plan.method != "fednl":
        return plan
    plan = replace(plan, rounds=plan.rounds * SHORT_ROUNDS, epochs=plan.epochs / SHORT_ROUNDS)
    if plan.drift_correction or given & {"server_lr", "server_momentum"}:
        return plan
    return replace(plan, server_momentum=SERVER_MOMENTUM)
