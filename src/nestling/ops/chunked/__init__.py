"""The `torch` back end: chunk-parallel plain PyTorch, for any device and dtype, with double backward."""
