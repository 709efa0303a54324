"""The `native` back end: C++ kernels with vector instructions and threads."""
