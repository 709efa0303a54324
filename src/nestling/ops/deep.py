"""`deep_memory`, the primitive of Titans and Hope."""

import torch
from torch import Tensor

from nestling.errors import InputError
from nestling.ops.backends import cast, no_autocast, resolve_backend, working_dtype
from nestling.ops.checks import check_axes, check_flags, check_floats, check_place
from nestling.ops.chunked.deep import chunked_deep
from nestling.ops.cuda import plan, self_check, support
from nestling.ops.deep_rule import DeepRule, DeepState, DeepWeights, Tokens, empty_state
from nestling.ops.native.deep import native_deep
from nestling.ops.reference.deep import reference_deep


def deep_memory(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    decay: Tensor,
    momentum: Tensor | None,
    weights: DeepWeights,
    rule: DeepRule,
    state: DeepState | None = None,
    mask: Tensor | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, DeepState]:
    """Train a small MLP for each row and head to map k to v, and read it at q as it learns.

    Each layer's weights are the trained ones plus a change E. With that layer's input z and output error d, both
    taken at the chunk's starting weights:

        S = mu S - (1 - mu) eta z d^T                   mu = 0 without momentum
        E = alpha E - eta z z^T E + S                   the middle term only with `rule.erase`

    Args:
        q, k, v: [B,T,H,D]. Keys should have length one at most. Adaptive projections normalise their outputs.
        rate, decay, momentum: logits [B,T,H] of eta / `rule.max_rate`, alpha and mu. `momentum` may be None.
        mask: bool [B,T], true at real tokens. Padding changes nothing and reads zero.
        reset: bool [B,T], true where the state and its chunk clock restart before the token.

    Returns:
        The outputs [B,T,H,D]; each token's surprise [B,T,H], which carries no gradient; and the new state.
        Surprise is half the squared length of the loss's gradient at the main memory's output: for L2, the loss itself.
    """
    tokens = Tokens(q, k, v, rate, decay, momentum)
    _check_inputs(tokens, weights, rule)
    check_flags(q, mask, reset)
    dtype = working_dtype(v)
    asked = backend
    backend = resolve_backend(rule_backend(rule, backend), q.device, dtype, is_deep=True)
    if backend == "cuda":
        backend = support.settle(asked, plan.obstacle(rule, *weights.w_in.shape[2:]))
    tokens = Tokens(q.to(dtype), k.to(dtype), v.to(dtype), rate.to(dtype), decay.to(dtype), cast(momentum, dtype))
    weights = DeepWeights(weights.w_in.to(dtype), weights.w_out.to(dtype), cast(weights.readout, dtype))
    if state is None:
        state = empty_state(q.shape[0], weights, momentum is not None)
    _check_state(state, tokens, weights)
    state = DeepState(state.change.to(dtype), state.anchor.to(dtype), cast(state.velocity, dtype), state.clock)
    if not q.numel():
        return torch.zeros_like(v), torch.zeros_like(tokens.rate), state

    if backend == "cuda":
        from nestling.ops.cuda.deep import cuda_deep

        self_check.check_deep(cuda_deep, chunked_deep, tokens, weights, rule, coarse := support.is_coarse(v))
        out, surprise, state = cuda_deep(tokens, weights, rule, state, mask, reset, coarse)
        return out.to(v.dtype), surprise, state
    run = {"reference": reference_deep, "torch": chunked_deep, "native": native_deep}[backend]
    if backend == "torch" and reset is not None:  # Resets decide the number of chunks, which no graph can hold.
        run = torch.compiler.disable(run)
    with no_autocast(q):
        out, surprise, state = run(tokens, weights, rule, state, mask, reset)
    return out.to(v.dtype), surprise, state


def rule_backend(rule: DeepRule, backend: str) -> str:
    """The back end to ask for. The printed forms have no kernels."""
    if rule.printed and backend in ("native", "cuda"):
        raise InputError(f"printed={list(rule.printed)} cannot go with the {backend} back end; use auto or torch")
    return "torch" if rule.printed and backend == "auto" else backend


def _check_inputs(tokens: Tokens, weights: DeepWeights, rule: DeepRule) -> None:
    q = tokens.q
    check_axes("q", q, "[B,T,H,D]")
    check_axes("w_in", weights.w_in, "[H,M,D,F]")
    heads = q.shape[2]
    dim = q.shape[3]
    hidden = max(1, weights.w_in.shape[3])
    check_floats("k", tokens.k, q, q.shape)
    check_floats("v", tokens.v, q, q.shape)
    check_floats("rate", tokens.rate, q, q.shape[:3])
    check_floats("decay", tokens.decay, q, q.shape[:3])
    check_floats("momentum", tokens.momentum, q, q.shape[:3])
    check_floats("w_in", weights.w_in, q, (heads, rule.memories, dim, hidden))
    check_floats("w_out", weights.w_out, q, (heads, rule.memories, hidden, dim))
    check_floats("readout", weights.readout, q, (heads, 2, dim))
    if weights.readout is None and ("rate" in rule.adaptive or "decay" in rule.adaptive):
        raise ValueError("an adaptive rate or decay needs weights.readout")


def _check_state(state: DeepState, tokens: Tokens, weights: DeepWeights) -> None:
    heads, memories, dim, hidden = weights.w_in.shape
    batch = tokens.q.shape[0]
    for name, tensor in (("change", state.change), ("anchor", state.anchor), ("velocity", state.velocity)):
        check_floats(f"state.{name}", tensor, tokens.q, (batch, heads, memories, 2 * dim * hidden))
    if (state.velocity is None) != (tokens.momentum is None):
        raise ValueError("the state has a velocity exactly when there is momentum")
    if state.clock.dtype != torch.long:
        raise TypeError(f"state.clock must be int64, not {state.clock.dtype}")
    check_place("state.clock", state.clock, tokens.q, [(batch,)])
