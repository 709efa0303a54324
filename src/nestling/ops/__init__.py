"""Pure tensor functions. Every memory is projections and gates around `scan` or `deep_memory`."""

from nestling.ops.backends import BACKENDS, PRECISIONS, resolve_backend
from nestling.ops.conv import short_conv
from nestling.ops.deep import deep_memory
from nestling.ops.deep_rule import NORM_EPS, DeepRule, DeepState, DeepWeights
from nestling.ops.dense import linear
from nestling.ops.linear_memory import gated_delta_rule, scan
from nestling.ops.machine import choose_device, fast_bfloat16, tune_process
from nestling.ops.native.loader import instruction_set
from nestling.ops.pointwise import cross_entropy, rms_norm, swiglu

__all__ = [
    "BACKENDS",
    "NORM_EPS",
    "PRECISIONS",
    "DeepRule",
    "DeepState",
    "DeepWeights",
    "choose_device",
    "cross_entropy",
    "deep_memory",
    "fast_bfloat16",
    "gated_delta_rule",
    "instruction_set",
    "linear",
    "resolve_backend",
    "rms_norm",
    "scan",
    "short_conv",
    "swiglu",
    "tune_process",
]
