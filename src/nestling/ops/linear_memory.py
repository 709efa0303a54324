"""`scan`, the primitive of every linear memory, and the gated delta rule on top of it."""

import torch
from torch import Tensor

from nestling.ops.backends import cast, no_autocast, resolve_backend, working_dtype
from nestling.ops.checks import check_axes, check_flags, check_floats
from nestling.ops.chunked.scan import chunked_scan
from nestling.ops.cuda import linear, self_check, support
from nestling.ops.flags import by_row
from nestling.ops.native.scan import native_scan
from nestling.ops.reference.scan import reference_scan


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    a: Tensor | None = None,
    b: Tensor | None = None,
    state: Tensor | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run `S = Diag(exp g) S + b (a^T S) + k v^T` along the sequence, reading `out = S^T q` after each write.

    Args:
        q, k: [B,T,H,K].
        v: [B,T,H,V].
        g: log decay, [B,T,H] or [B,T,H,K]. None keeps everything.
        a: [B,T,H,K], reads the undecayed state. None erases nothing.
        b: [B,T,H,K], where that reading is written. None means `k`, which is faster.
        state: [B,H,K,V], zero by default.
        mask: bool [B,T], true at real tokens. Padding changes nothing and reads zero.
        reset: bool [B,T], true where the state is emptied before the token.
        transposed: read `out = S q` instead, with q [B,T,H,V] and out [B,T,H,K], as Oja's rule needs.

    Returns:
        The outputs [B,T,H,V] in v's dtype, and the final state in float32 (float64 for float64 values).
    """
    if b is not None and a is None:
        raise ValueError("b writes back what a reads, so it needs a")
    return _dispatch(q, k, v, g, a, b, None, state, mask, reset, backend, transposed)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run `S' = exp(g) S; S = S' + beta k (v - S'^T k)^T; out = S^T q`, with no hidden scaling or normalising.

    `beta` is [B,T,H]; all else is as in `scan`, of which this is the case `a = -beta exp(g) k` with values `beta v`.
    """
    return _dispatch(q, k, v, g, None, None, beta, state, mask, reset, backend, transposed=False)


def _dispatch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    beta: Tensor | None,
    state: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    backend: str,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    check_axes("k", k, "[B,T,H,K]")
    check_axes("v", v, "[B,T,H,V]")
    batch, length, heads, key_dim = k.shape
    state_shape = (batch, heads, key_dim, v.shape[3])
    check_floats("v", v, k, (*k.shape[:3], v.shape[3]))
    check_floats("q", q, k, v.shape if transposed else k.shape)
    check_floats("g", g, k, k.shape[:3], k.shape)
    check_floats("a", a, k, k.shape)
    check_floats("b", b, k, k.shape)
    check_floats("beta", beta, k, k.shape[:3])
    check_floats("state", state, k, state_shape)
    check_flags(k, mask, reset)

    out_dtype = v.dtype
    dtype = working_dtype(v)
    backend = resolve_backend(backend, k.device, dtype)
    if backend == "cuda":  # fla-core has no transposed read.
        backend = "torch" if transposed else support.settle(backend, linear.obstacle(k))
    coarse = backend == "cuda" and support.is_coarse(v)
    q = q.to(dtype)
    k = k.to(dtype)
    v = v.to(dtype)
    a = cast(a, dtype)
    b = cast(b, dtype)
    beta = cast(beta, dtype)
    state = k.new_zeros(state_shape) if state is None else state.to(dtype)
    g = k.new_zeros(batch, length, heads) if g is None else g.to(dtype)
    g = g[..., None] if g.ndim == 3 else g
    if not k.numel() or not v.numel():
        return torch.zeros_like(k if transposed else v, dtype=out_dtype), state

    with no_autocast(k):
        if backend == "native":
            out, state = native_scan(q, k, v, g, a, b, beta, state, mask, reset, transposed)
            return out.to(out_dtype), state
        if mask is not None:  # A token of zeros changes nothing.
            q, k, v, g = (by_row(~mask, 0.0, x) for x in (q, k, v, g))
            a, b, beta = (None if x is None else by_row(~mask, 0.0, x) for x in (a, b, beta))
            reset = None if reset is None else reset & mask
        given = q, k, v, g, a, b, beta
        if backend == "cuda":
            self_check.check_scan(linear.cuda_scan, _plain_scan, given, k, coarse)
            out, state = linear.cuda_scan(*given, state, reset, coarse)
        else:
            out, state = _plain_scan(*given, state, reset, transposed, backend)
    return out.to(out_dtype), state


def _plain_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    beta: Tensor | None,
    state: Tensor,
    reset: Tensor | None,
    transposed: bool = False,
    backend: str = "torch",
) -> tuple[Tensor, Tensor]:
    if beta is not None:
        a = -beta[..., None] * g.exp() * k
        v = beta[..., None] * v
    return (reference_scan if backend == "reference" else chunked_scan)(q, k, v, g, a, b, state, reset, transposed)
