"""Norms, gates and the loss: one pass over memory each on the native back end, plain PyTorch elsewhere."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nestling.ops.backends import cast, resolve_backend, working_dtype
from nestling.ops.checks import check_floats
from nestling.ops.deep_rule import NORM_EPS
from nestling.ops.native.kernel import run_kernel
from nestling.ops.native.pointwise import fits_vectors, native_cross_entropy, native_rms_norm, native_swiglu

LEAST_LOG = -100.0
"""Stands for the logarithm of a probability of zero."""


class SoftmaxSummary(NamedTuple):
    """Of the softmax of logits [T,V].

    Attributes:
        log_totals: [T]. A logit less this is a log-probability.
        entropies: [T], in nats.
        top_logs: [T], the log-probability of the likeliest token.
        sums: [V], each token's probabilities summed over the positions.
    """

    log_totals: Tensor
    entropies: Tensor
    top_logs: Tensor
    sums: Tensor


def rms_norm(
    x: Tensor, weight: Tensor, gate: Tensor | None = None, backend: str = "auto", eps: float = NORM_EPS
) -> Tensor:
    """Scale the last axis of x [...,D] to a root mean square of one, then by weight [D] and SiLU(gate [...,D])."""
    check_floats("x", x, x, x.shape)
    check_floats("weight", weight, x, x.shape[-1:])
    check_floats("gate", gate, x, x.shape)
    dtype = working_dtype(x)
    wide = x.to(dtype)
    wide_weight = weight.to(dtype)
    gate = cast(gate, dtype)
    if _is_native(backend, wide) and fits_vectors(x):
        return native_rms_norm(wide, wide_weight, gate, eps).to(weight.dtype)
    out = F.rms_norm(wide, weight.shape, wide_weight, eps)
    return (out if gate is None else out * F.silu(gate)).to(weight.dtype)


def swiglu(gate: Tensor, up: Tensor, backend: str = "auto") -> Tensor:
    """SiLU(gate) * up, for two tensors of one shape."""
    check_floats("gate", gate, up, up.shape)
    if gate.dtype == up.dtype == torch.float32 and _is_native(backend, up) and fits_vectors(up):
        return native_swiglu(gate, up)
    return F.silu(gate) * up


def cross_entropy(logits: Tensor, labels: Tensor, backend: str = "auto") -> Tensor:
    """The loss in nats [...] of logits [...,V] at int64 labels [...]; zero where the label is -100."""
    check_floats("logits", logits, labels, (*labels.shape, logits.shape[-1]))
    if labels.dtype != torch.long:
        raise TypeError(f"labels must be int64, not {labels.dtype}")
    logits = logits.to(working_dtype(logits))
    if _is_native(backend, logits) and logits.numel():
        return native_cross_entropy(logits, labels)[0]
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), reduction="none").view(labels.shape)


def losses_and_slope(logits: Tensor, labels: Tensor, backend: str, may_overwrite: bool) -> tuple[Tensor, Tensor]:
    """`cross_entropy` without a graph, and the gradient of its sum. It is faster if it `may_overwrite` the logits."""
    logits = logits.detach()
    is_plain = type(logits) is Tensor and logits.dtype == torch.float32 and logits.is_contiguous()
    if may_overwrite and is_plain and _is_native(backend, logits):
        losses = logits.new_empty(labels.shape)
        run_kernel("cross_entropy_in_place", {"logits": logits, "labels": labels, "loss": losses})
        return losses, logits
    with torch.enable_grad():
        losses = cross_entropy(logits.requires_grad_(), labels, backend)
        return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


@torch.no_grad()
def softmax_summary(logits: Tensor, backend: str = "auto") -> SoftmaxSummary:
    """Summarise logits [T,V] without a graph. The native kernel allocates nothing of their size."""
    if _is_native(backend, logits) and logits.dtype == torch.float32 and logits.numel():
        length, vocabulary = logits.shape
        summary = SoftmaxSummary(*(logits.new_empty(size) for size in (length, length, length, vocabulary)))
        run_kernel("softmax_summary", {"logits": logits.detach(), **summary._asdict()})
        return summary
    log_totals = logits.logsumexp(1)
    logs = logits - log_totals[:, None]
    chances = logs.exp()
    entropies = -torch.linalg.vecdot(chances, logs.clamp(min=LEAST_LOG))
    return SoftmaxSummary(log_totals, entropies, logs.amax(1), chances.sum(0))


@torch.no_grad()
def top_k(x: Tensor, count: int, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """The `count` largest values of each row of x [T,N], in falling order, and their columns."""
    if not (_is_native(backend, x) and x.dtype == torch.float32 and len(x) and count):
        return x.topk(count)
    values = x.new_empty(len(x), count)
    columns = torch.empty_like(values, dtype=torch.long)
    run_kernel("top_k", {"x": x.detach(), "values": values, "columns": columns})
    return values, columns


def _is_native(backend: str, x: Tensor) -> bool:
    return resolve_backend(backend, x.device, x.dtype) == "native"
