"""Finds the matrices in a GGUF file's tensors, some of which stack experts or fuse several projections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from forkwright.hub.gguf import TensorEntry
from forkwright.kernels.quantization import QuantizedWeight, Weight, dense
from forkwright.runtime.models.gguf.blocks import read_tensor
from forkwright.runtime.models.layers.attention import AttentionSpec
from forkwright.runtime.models.layers.block import AnySublayerSpec
from forkwright.runtime.models.layers.scan import ScanSpec


@dataclass(frozen=True)
class Part:
    """A tensor in the file, or a contiguous piece of one."""

    module: str
    suffix: str
    """It is ".weight", ".bias", ".scale" or empty."""
    entry: TensorEntry
    scale: TensorEntry | None = None
    """NVFP4's factor for the whole matrix, which is a tensor of its own."""
    expert: int | None = None

    def read(self) -> Weight:
        weight = read_tensor(self.entry)
        if self.scale and isinstance(weight, QuantizedWeight) and weight.global_scales is not None:
            return replace(weight, global_scales=weight.global_scales * dense(read_tensor(self.scale)))
        return weight


def split(part: Part, mixer: AnySublayerSpec | None) -> Iterator[Part]:
    """Split a stack of experts, and what the converter fused. `mixer` is that of the part's layer."""
    if part.module.endswith("_exps") and len(part.entry.shape) == 3:
        for expert in range(part.entry.shape[0]):
            entry = _rows(part.entry, expert, expert + 1)
            scale = part.scale and _rows(part.scale, expert, expert + 1)
            entry = replace(entry, shape=entry.shape[1:])
            yield from split(replace(part, entry=entry, scale=scale, expert=expert), mixer)
    elif (sizes := _fused_sizes(part, mixer)) and sum(sizes.values()) == part.entry.shape[0]:
        for module, ends in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            yield replace(part, module=module, entry=_rows(part.entry, *ends))
    else:
        yield part


def _fused_sizes(part: Part, mixer: AnySublayerSpec | None) -> dict[str, int]:
    """The modules that a part holds, each with its number of outputs."""
    rows = part.entry.shape[0]
    match part.module, mixer:
        case "ffn_gate_up_exps", _ if part.expert is not None:
            return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
        case "attn_qkv", AttentionSpec() as attention if not attention.style.is_fused:
            keys = attention.kv_heads * attention.head_size
            return {"attn_q": attention.input_sizes["q"], "attn_k": keys, "attn_v": keys}
        case "attn_qkv_gate", ScanSpec() as scan:
            return {"attn_qkv": scan.channels, "attn_gate": scan.values_size}
        case "ssm_beta_alpha", _:
            return dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
    return {}


def _rows(entry: TensorEntry, start: int, stop: int) -> TensorEntry:
    first = entry.start + start * entry.size // entry.shape[0]
    return replace(entry, shape=(stop - start, *entry.shape[1:]), start=first)
