"""From a checkpoint to a model that runs: its path, precision, size, rounding and kernels."""
