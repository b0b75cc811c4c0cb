"""The arithmetic of a step, behind the interface in `interface.py`: Numba on a CPU, Triton on a GPU."""
