"""Compile every kernel ahead of time, with no GPU, and print each one's shared memory as JSON.

This runs in a process of its own, since Triton either interprets or compiles, as it was told when it was imported.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nestling import ops
from nestling.ops.cuda.backward import backward_kernel
from nestling.ops.cuda.forward import decode_kernel, forward_kernel
from nestling.ops.cuda.plan import Plan

HOPE = {"erase": True, "self_target": True, "adaptive": ("k", "v", "rate", "decay")}
PLANS = {
    "titans": Plan.of(ops.DeepRule(), 64, 128, momentum=True, coarse=True),
    "hope": Plan.of(ops.DeepRule(**HOPE), 64, 64, momentum=False, coarse=True),
    "small": Plan.of(ops.DeepRule(**HOPE), 16, 16, momentum=True, coarse=True),
    "titans-float32": Plan.of(ops.DeepRule(), 16, 24, momentum=True, coarse=False),
    "largest": Plan.of(ops.DeepRule(**HOPE), 64, 64, momentum=True, coarse=True),
    "widest": Plan.of(ops.DeepRule(loss="huber"), 128, 64, momentum=True, coarse=True),
    "odd": Plan.of(ops.DeepRule(adaptive=("q",), read="chunk_start", loss="dot"), 7, 5, momentum=False, coarse=False),
}
FLOATS = "*fp32"
TYPES = {
    **dict.fromkeys(("given", "dgiven"), (FLOATS,) * 6),
    **dict.fromkeys(("state", "history", "all_dstate", "old", "new"), (FLOATS,) * 3),
    **dict.fromkeys(("length", "heads", "tiles", "first", "stop", "span", "chunk_size", "period"), "i32"),
    **{"results": (FLOATS,) * 2, "clocks": ("*i64",) * 2, "places": "*i64", "flags": "*i32"},
    **{"mask": "*i1", "reset": "*i1", "R": "constexpr"},
}


def shared_bytes(kernel, plan, architecture):
    source = ASTSource(kernel, {name: TYPES.get(name, FLOATS) for name in kernel.arg_names}, {"R": plan})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), plan.launch)
    assert compiled.asm["cubin"]
    return compiled.metadata.shared


if __name__ == "__main__":
    plan, architecture = PLANS[sys.argv[1]], int(sys.argv[2])
    kernels = forward_kernel, backward_kernel, decode_kernel
    print(json.dumps({kernel.__name__: shared_bytes(kernel, plan, architecture) for kernel in kernels}))
