"""GPU kernels, written in Triton.

Triton recompiles a kernel when the specialization of an integer argument changes, and a CUDA graph freezes
its arguments. So values fixed by the model are `constexpr`, and values that change between steps are read
from device memory. Any index that is multiplied by a stride is widened to 64 bits first.
"""
