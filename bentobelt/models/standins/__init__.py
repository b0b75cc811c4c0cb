"""Modules that stand in for those of any torch model, and multiply with our kernels."""
