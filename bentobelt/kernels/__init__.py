"""The backends that run a program, behind `interface.py`: Numba on a CPU, Triton on a GPU, and plain PyTorch."""
