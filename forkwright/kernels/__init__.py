"""The arithmetic of a step: one interface, a plain torch reference, and compiled kernels for the CPU."""
