"""The small networks that weigh what the prediction cache says against what the model says."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from nestling.continuum.candidates import FEATURES, Candidates, Prediction
from nestling.continuum.counts import COUNT_FEATURES
from nestling.errors import InputError
from nestling.outputs import json_with, write_output
from nestling.records import read_record, seal

GATE_FILE = json_with("gate", "checksum", description="a gate of the prediction cache")

_BUILT_IN = Path(__file__).with_name("gate.json")
_HIDDEN_UNITS = 32
_REWEIGHTING_UNITS = 16


class _Tanh(nn.Module):
    """On AMD's CPUs, torch's own tanh takes ten times as long as its sigmoid."""

    def forward(self, x: Tensor) -> Tensor:
        return 2 * (2 * x).sigmoid() - 1


class Gate(nn.Module):
    """Up to a common factor, every token's probability p becomes `q = p exp(bias)`.

    A candidate's then becomes `q exp(keep) + exp(add)`. The network `reweighting` gives the bias from the features of
    the token's counts, and `layers` give `keep` and `add` from those of the candidate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reweighting = nn.Sequential(
            nn.Linear(COUNT_FEATURES, _REWEIGHTING_UNITS),
            _Tanh(),
            nn.Linear(_REWEIGHTING_UNITS, 1),
        )
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, _HIDDEN_UNITS),
            _Tanh(),
            nn.Linear(_HIDDEN_UNITS, _HIDDEN_UNITS),
            _Tanh(),
            nn.Linear(_HIDDEN_UNITS, 2),
        )

    def forward(self, features: Tensor, log_q: Tensor) -> Tensor:
        """The candidates' new logits [C]."""
        keep, add = self.layers(features).unbind(1)
        return torch.logaddexp(log_q + keep, 3 * add - 8)  # An untrained gate adds next to nothing.

    def bias(self, count_features: Tensor) -> Tensor:
        """[C], for C tokens."""
        return self.reweighting(count_features)[:, 0]

    def correct(self, prediction: Prediction, candidates: Candidates, out: Tensor) -> None:
        """Write the new logits into `out` [T,V]."""
        positions, tokens, features = candidates
        torch.add(prediction.logits, prediction.bias, out=out)
        log_totals = prediction.summary.log_totals[positions]
        out[positions, tokens] = self(features, out[positions, tokens] - log_totals) + log_totals

    def save(self, path: Path) -> None:
        weights = {name: tensor.double().round(decimals=5).tolist() for name, tensor in self.state_dict().items()}
        with write_output(path, GATE_FILE) as temporary:
            temporary.write_text(seal({"gate": weights}) + "\n")


def load_gate(file: str | None, device: torch.device) -> Gate:
    """The gate in a file that `nestling train-gate` wrote, or else the built-in one."""
    path = Path(file) if file else _BUILT_IN
    if not path.is_file():
        raise InputError(f"the prediction_gate {path} is not a file")
    return _load(path.resolve(), path.stat().st_mtime_ns, device)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _load(path: Path, modified: int, device: torch.device) -> Gate:
    with torch.device("meta"):  # Drawing first weights would disturb the caller's random numbers.
        gate = Gate()
    record = read_record(path)
    try:
        weights = {name: torch.tensor(values, dtype=torch.float32) for name, values in record["gate"].items()}
        gate.load_state_dict(weights, assign=True)
    except (KeyError, AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{path} is not a gate of the prediction cache") from None
    return gate.requires_grad_(False).to(device)
