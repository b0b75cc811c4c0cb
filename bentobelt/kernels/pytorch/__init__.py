"""Plain PyTorch, for any device: the paged path on a CPU, and what a GPU falls back to."""
