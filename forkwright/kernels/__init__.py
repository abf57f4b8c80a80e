"""The kernel interface, and its back ends: a plain torch reference, Numba for CPUs and Triton for GPUs."""
