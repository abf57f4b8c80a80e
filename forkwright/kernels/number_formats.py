"""The constants of the quantized formats, which both the quantizers and the kernels need."""

GROUP = 32
"""How many consecutive inputs share a scale, unless a format says otherwise."""

NARROW_GROUP = 16
"""The group of NVFP4 and of GGUF's Q6_K."""

SUPER_GROUP = 256
"""In GGUF's K-quants, the scales of this many inputs are small integers times one float."""

E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each 4-bit float. These are integers, so FP4 weights use the integer kernels."""

INT16_GROUP = 64

INT16_ROW_LENGTH = 32760.0
INT16_WEIGHT_LENGTH = 65400.0
"""The largest Euclidean norms of a group of activations and of a group of weights, before rounding.

No dot product exceeds the product of the norms, so these keep every sum within an int32.
"""
