"""The arithmetic of a step, behind `interface.py`: Numba on a CPU, Triton on a GPU, and plain PyTorch on either."""
