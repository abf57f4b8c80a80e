"""Kernels for the CPU, compiled by Numba. `docs/kernels.md` is the map of this package."""
