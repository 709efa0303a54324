"""What the FedNL paper claims for its design, `mag`, in each experiment."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from nestling.federated.experiments.arms import BASELINES, BEFORE_AVERAGING
from nestling.stats import Interval


class Claim(NamedTuple):
    """`mag` does better than the arm `rival`. `merit` turns a test's score into a number for which more is better.

    With a `margin`, the claim is only that `mag` does not fall further behind than that.
    """

    text: str
    rival: str
    merit: Callable[[Any], float] = float
    form: str = "+.1%"
    on_unseen: bool = False
    margin: float = 0.0


def verdict(lead: Interval | None, margin: float) -> str:
    if lead is None or lead[0] <= -margin <= lead[1]:
        return "undecided"
    return "reproduced" if lead[0] > -margin else "not reproduced"


def _fall_in_loss(bins: list[float]) -> float:
    return 1 - bins[-1] / bins[0]


def _log_likelihood(bins: list[float]) -> float:
    return -fmean(bins)


_ABLATIONS = {
    "mag_frozen_lora": "Training LoRA",
    "mag_alone": "Keeping attention beside the memory",
    "mag_hebbian": "The delta rule, in place of a Hebbian write,",
}
_CHEAP_AVERAGING = Claim("Averaging costs a client less than 5 points", BEFORE_AVERAGING, margin=0.05)
CLAIMS = {
    "needles": [
        *(Claim(f"It finds more needles than {rival}", rival) for rival in BASELINES),
        Claim("Its training transfers to an unseen template", "backbone", on_unseen=True),
        _CHEAP_AVERAGING,
    ],
    "mmlu": [*(Claim(f"It answers more questions than {rival}", rival) for rival in BASELINES), _CHEAP_AVERAGING],
    "streaming": [Claim("Its loss falls further along a stream than that of fedavg", "fedavg", _fall_in_loss)],
    "ablations": [
        Claim(f"{part} lowers the loss", rival, _log_likelihood, "+.3f") for rival, part in _ABLATIONS.items()
    ],
}
