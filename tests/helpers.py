"""Measures shared by the tests."""

import torch


def relative_error(a, b):
    """max|a - b| / max(1, max|b|), in float64. Infinite if either side is not finite, so no bound can pass it."""
    assert a.shape == b.shape, f"shapes differ: {list(a.shape)} and {list(b.shape)}"
    a, b = a.detach().double(), b.detach().double()
    if not (torch.isfinite(a).all() and torch.isfinite(b).all()):
        return float("inf")
    return ((a - b).abs().max() / b.abs().max().clamp(min=1)).item() if a.numel() else 0.0
