"""Numba kernels. Every sum runs in an order fixed by its row alone, so a row has the same bits in any batch."""
