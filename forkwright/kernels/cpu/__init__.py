"""CPU kernels, compiled by Numba. `docs/kernels.md` describes the method and lists the modules."""
