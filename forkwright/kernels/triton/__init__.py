"""Kernels for GPUs, in Triton.

Triton compiles a kernel again for each new kind of integer argument, and a CUDA graph freezes its arguments.
So whatever a model fixes is a `constexpr`, and whatever changes between steps is read from device memory.
Any index that is multiplied by a stride is widened to 64 bits first.
"""
