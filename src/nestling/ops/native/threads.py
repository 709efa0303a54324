"""Lets the kernels run on torch's own worker threads."""

import ctypes

import torch


def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch has loaded, or 0 to start threads of our own.

    Torch's workers spin for milliseconds after each operation, so other threads would have to fight them for cores.
    """
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


OPENMP_ENTRY = _openmp_entry()
