"""The recall study's cells. Each reads x [B,T,D] from an empty state and returns its outputs at columns `slots`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nestling import ops
from nestling.errors import InputError
from nestling.memory import Memory
from nestling.memory.parts import logit

Slots = Tensor | slice
CONV_SIZE = 4
_FEW_SLOTS = 2  # For so few outputs, attending to every token costs less than a scan.


class Projection(nn.Linear):
    """A linear map to one head [B,T,1,N]. With `taps`, a depthwise convolution and SiLU follow."""

    def __init__(self, dim: int, width: int, taps: int, backend: str) -> None:
        super().__init__(dim, width)
        self.backend = backend
        bound = max(1, taps) ** -0.5
        self.taps = nn.Parameter(torch.empty(taps, 1, width).uniform_(-bound, bound)) if taps else None
        self.tap_bias = nn.Parameter(torch.empty(1, width).uniform_(-bound, bound)) if taps else None

    def forward(self, x: Tensor, normalise: bool = False) -> Tensor:
        y = super().forward(x)[:, :, None]
        if self.taps is None:
            return F.normalize(y, dim=3) if normalise else y
        empty = y.new_zeros(len(y), len(self.taps) - 1, *y.shape[2:])
        return ops.short_conv(y, self.taps, empty, None, None, normalise, self.backend, self.tap_bias)[0]


class Cell(nn.Module):
    decay: nn.Linear | None

    def start_decay(self, forgetting: float) -> bool:
        """As `Memory.start_decay`."""
        if self.decay is not None:
            nn.init.constant_(self.decay.bias, -logit(forgetting))
        return self.decay is not None


class DeltaCell(Cell):
    """The delta rule on one head, with a decay for each key channel if it is `gated`."""

    def __init__(self, dim: int, backend: str, taps: int = 0, gated: bool = True) -> None:
        super().__init__()
        self.backend = backend
        self.q, self.k, self.v = (Projection(dim, dim, taps, backend) for _ in range(3))
        self.rate = nn.Linear(dim, 1)
        self.decay = nn.Linear(dim, dim) if gated else None
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        beta = self.rate(x).sigmoid()
        g = torch.zeros_like(beta) if self.decay is None else log_sigmoid(self.decay(x))[:, :, None]
        y, _ = ops.gated_delta_rule(self.q(x).tanh(), self.k(x, True), self.v(x), g, beta, backend=self.backend)
        return self.out(y[:, slots, 0] / math.sqrt(x.shape[2]))


class RemovalCell(Cell):
    """The RWKV-7-style cell. Without `removes` its transition is diagonal, and two of its projections are unused."""

    def __init__(self, dim: int, backend: str, taps: int = 0, removes: bool = True) -> None:
        super().__init__()
        self.backend = backend
        self.removes = removes
        self.q, self.k, self.v = (Projection(dim, dim, taps, backend) for _ in range(3))
        self.decay = nn.Linear(dim, dim)
        self.direction = nn.Linear(dim, dim)
        self.rate = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        if not removes:
            self.direction.requires_grad_(False)
            self.rate.requires_grad_(False)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        assert self.decay is not None
        g = log_sigmoid(self.decay(x))[:, :, None]
        dim = x.shape[2]
        a = None
        b = None
        if self.removes:  # The removal reads the decayed state, and its rate has the decay as a factor too.
            b = self.direction(x).tanh()[:, :, None]
            a = self.rate(x).sigmoid()[:, :, None] * b * (2 * g).exp() * (-1 / dim)
        y, _ = ops.scan(self.q(x).tanh(), self.k(x).tanh(), self.v(x), g, a, b, backend=self.backend)
        return self.out(y[:, slots, 0] / dim)  # The scales of q and k, taken out of the scan.


class MambaCell(Cell):
    """The study's Mamba-2: eight heads that share B and C of length 16, with no norm and a decay that starts at 0.5."""

    heads = 8
    state_size = 16

    def __init__(self, dim: int, backend: str, taps: int = CONV_SIZE) -> None:
        super().__init__()
        if 2 * dim % self.heads:
            raise InputError(f"the Mamba arms need a width that is a multiple of 4, not {dim}")
        self.backend = backend
        self.v = Projection(dim, 2 * dim, taps, backend)
        self.k = Projection(dim, self.state_size, taps, backend)
        self.q = Projection(dim, self.state_size, taps, backend)
        self.gate = nn.Linear(dim, 2 * dim)
        self.step = nn.Linear(dim, self.heads)
        self.out = nn.Linear(2 * dim, dim)
        self.step_bias = nn.Parameter(torch.zeros(self.heads))
        self.log_decay_scale = nn.Parameter(torch.zeros(self.heads))
        self.skip = nn.Parameter(torch.ones(self.heads))

    def start_decay(self, forgetting: float) -> bool:
        nn.init.constant_(self.log_decay_scale, math.log(-math.log2(1 - forgetting)))
        return True

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        step = -log_sigmoid(-(self.step(x) + self.step_bias))
        v = self.v(x).view(*x.shape[:2], self.heads, -1)
        q = self.q(x)
        k = self.k(x)
        g = -step * self.log_decay_scale.exp()
        if isinstance(slots, Tensor) and len(slots) <= _FEW_SLOTS:
            y = _dual_form(q[:, slots, 0], k[:, :, 0], v, step, g, slots)
        else:
            q, k = (shared.expand(-1, -1, self.heads, -1) for shared in (q, k))
            y = ops.scan(q, k, step[..., None] * v, g, backend=self.backend)[0][:, slots]
        y = torch.addcmul(y, self.skip[:, None], v[:, slots]).flatten(2)
        return self.out(y * F.silu(self.gate(x[:, slots])))


def _dual_form(q: Tensor, k: Tensor, v: Tensor, step: Tensor, g: Tensor, slots: Tensor) -> Tensor:
    """Mamba-2's outputs [B,S,H,V] at `slots`, as attention of their q [B,S,K] to k [B,T,K] and v [B,T,H,V].

    `step` and the log decay g are [B,T,H].
    """
    time = torch.arange(k.shape[1], device=k.device)
    is_read = (time <= slots[:, None])[..., None]  # [S,T,1]
    decays = g[:, None] * is_read
    # Summed from the slot backwards, so that the recent tokens' weights lose no precision.
    later_decays = decays.flip(2).cumsum(2).flip(2) - decays
    weights = (q @ k.mT)[..., None] * later_decays.clamp(min=-80).exp() * step[:, None] * is_read
    # One product of every head's weights with every head's values is faster than many tiny ones.
    products = weights.mT.flatten(1, 2) @ v.flatten(2)
    return products.view(len(v), len(slots), v.shape[2], *v.shape[2:]).diagonal(dim1=2, dim2=3).mT


class LayerCell(Cell):
    """A registered memory, or an LSTM. With `taps`, a convolution of its input is added to that input."""

    def __init__(self, layer: Memory | nn.LSTM, dim: int, backend: str, taps: int = 0) -> None:
        super().__init__()
        self.layer = layer
        self.conv = Projection(dim, dim, taps, backend) if taps else None

    def start_decay(self, forgetting: float) -> bool:
        return isinstance(self.layer, Memory) and self.layer.start_decay(forgetting)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        return self.layer(x if self.conv is None else x + self.conv(x)[:, :, 0])[0][:, slots]


def log_sigmoid(x: Tensor) -> Tensor:
    """Several times as fast as `F.logsigmoid` on a CPU."""
    return x.clamp(min=-80).sigmoid().log()
