"""Every quantized layout, in each set of instructions that this processor can run."""

from ctypes import CFUNCTYPE, c_void_p
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from forkwright.kernels.cpu import host, rounding
from forkwright.kernels.cpu.compiler import BoundKernel
from forkwright.kernels.cpu.layouts import LAYOUTS, PANEL
from forkwright.kernels.cpu.matmul_tiles import multiply_tile
from forkwright.kernels.cpu.memory import Grid, Pointer
from forkwright.kernels.cpu.packing import layout_for, pack
from forkwright.kernels.quantization import QuantizedWeight, dense, quantize
from tests.kernels.support import fp4, k_quant, random

ROWS, INPUTS = 3, 512


def integers(bits, group=32, offsets=False):
    weight = k_quant(bits, PANEL, INPUTS)
    if group == 128:
        weight = replace(weight, scales=wide(weight.scales), offsets=wide(weight.offsets))
    if bits < 6 and not offsets:
        weight = replace(weight, offsets=weight.scales * -(1 << bits - 1))
    return replace(weight, super_scales=None)


def wide(numbers):
    return numbers[:, ::4].repeat_interleave(4, 1)


INT8 = quantize(random(PANEL, INPUTS), "int8")
WEIGHTS = {
    "int4/32": integers(4),
    "int4/32+offsets": integers(4, offsets=True),
    "int4/128": integers(4, 128),
    "int4/128+offsets": integers(4, 128, offsets=True),
    "int5/32": integers(5),
    "int5/32+offsets": integers(5, offsets=True),
    "int6/16": integers(6),
    "int8/32": INT8,
    "int8/32+offsets": QuantizedWeight(INT8.integers, INT8.scales, INT8.scales * 3),
    **{f"q{bits}_k": k_quant(bits, PANEL, INPUTS) for bits in (4, 5, 6)},
    **{kind: fp4(kind, PANEL, INPUTS) for kind in ("mxfp4", "nvfp4")},
}
for name in ("q4_k", "q5_k", "int8/32"):
    WEIGHTS[name].integers[0] = WEIGHTS[name].integers.max()

AVX512, VNNI = {"avx512f", "avx512bw"}, {"avx512vnni", "avxvnni"}
HIDDEN = {"all": set(), "256 bits": AVX512, "no VNNI": VNNI, "AVX2": AVX512 | VNNI}
if not host.IS_X86:
    HIDDEN = {"all": set(), "sdot": {"i8mm"}, "NEON": {"i8mm", "dotprod"}}


def hide(monkeypatch, features):
    monkeypatch.setattr(host, "FEATURES", host.FEATURES - features)
    monkeypatch.setattr(host, "HAS_VNNI", bool(host.FEATURES & VNNI))
    monkeypatch.setattr(host, "HAS_SIGNED_DOT", "dotprod" in host.FEATURES)


def multiply(rows, weight, layout, largest_int8):
    """One tile, compiled here since the kernels' cache holds code for this processor's own features."""
    blocks, form = INPUTS // layout.block_inputs, rounding.RowFormat.of(layout, largest_int8)
    packed = torch.empty(1, blocks, layout.block_bytes, dtype=torch.uint8)
    pack(weight, layout, packed)
    stride = ROWS * form.groups * form.group_words
    rounded, sums = np.zeros(blocks * stride, np.float32), np.zeros((ROWS, PANEL), np.float32)
    job = rounding.Round(
        Grid(Pointer(rows.numpy()), INPUTS), INPUTS, blocks, form, Grid(Pointer(rounded), stride)
    )
    BoundKernel(rounding.round_rows, job)(0, ROWS, Pointer(np.zeros(form.group, np.float32)))
    pointers = Pointer(rounded, str(largest_int8)), Pointer(packed.numpy(), layout.name), Pointer(sums)

    @numba.cfunc(numba.void(*map(numba.typeof, pointers)))
    def tile(left, panel, out):
        multiply_tile(ROWS, Grid(left, stride), panel, blocks, Grid(out, PANEL), Grid(panel, 0))

    CFUNCTYPE(None, *3 * [c_void_p])(tile.address)(*(pointer.address for pointer in pointers))
    return torch.from_numpy(sums)


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch):
    monkeypatch.setattr(host, "TILE_ROWS", ROWS)


def whole_rows():
    """Rows that int8 holds exactly, in groups of any size. One makes the sums as large as they can be."""
    rows = (random(ROWS, INPUTS) * 40).round().clamp(-127, 127)
    rows[:, ::16], rows[0] = -127, 127
    return rows


def assert_exact(name, largest_int8):
    weight, rows = WEIGHTS[name], whole_rows()
    ours, expected = multiply(rows, weight, LAYOUTS[name], largest_int8), rows @ dense(weight).T
    assert_close(ours, expected, atol=(1e-5 if largest_int8 else 3e-4) * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_checkpoints_weights_are_held_and_multiplied_exactly(name):
    assert layout_for(WEIGHTS[name], None) is LAYOUTS[name]
    assert_exact(name, rounding.largest_int8_for(LAYOUTS[name]))


@pytest.mark.parametrize("name", ["int4/128", "q6_k", "int8/32+offsets"])
def test_rows_may_be_int16(name):
    assert_exact(name, rounding.INT16)


@pytest.mark.parametrize("name", ["q4_k", "q5_k", "int8/32", "mxfp4"])
@pytest.mark.parametrize("hidden", list(HIDDEN)[1:])
def test_other_processors_get_the_same_products(monkeypatch, hidden, name):
    hide(monkeypatch, HIDDEN[hidden])
    assert_exact(name, rounding.largest_int8_for(LAYOUTS[name]))


@pytest.mark.parametrize(("bits", "error"), [(4, 0.095), (5, 0.053), (6, 0.028), (8, 0.017)])
@pytest.mark.parametrize("hidden", ["all", list(HIDDEN)[-1]])
def test_rotated_weights_are_nearly_as_good_as_their_bits_allow(monkeypatch, hidden, bits, error):
    hide(monkeypatch, HIDDEN[hidden])
    weight, layout, rows = random(PANEL, INPUTS, seed=1) ** 3, LAYOUTS[f"rotated{bits}"], random(ROWS, INPUTS)
    ours, expected = multiply(rows, weight, layout, rounding.largest_int8_for(layout)), rows @ weight.T
    assert (ours - expected).norm() < 1.15 * error * expected.norm()


@pytest.mark.parametrize(
    ("name", "on_disk"), [("q4_k", 4.5), ("q5_k", 5.5), ("q6_k", 6.5625), ("int4/32", 4.5)]
)
def test_gguf_types_take_about_their_size_on_disk(name, on_disk):
    assert 8 * LAYOUTS[name].block_bytes / (PANEL * LAYOUTS[name].block_inputs) <= 1.03 * on_disk
