"""The `cuda` back end: fla-core for `scan`, and our Triton kernels for `deep_memory`. Both load at first use."""
