"""Triton kernels and CUDA graphs. Matrix products are left to cuBLAS."""
