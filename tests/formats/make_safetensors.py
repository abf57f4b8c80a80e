"""Have each format's makers quantize a model, and record what their own dequantized weights compute.

usage: make_safetensors.py FOLDER [MODEL [FORMAT...]]    without a model, a tiny random one
needs: autoawq 0.2.9, gptqmodel 7.7, compressed-tensors 0.17 (0.21 for FP4 and MX), nvidia-modelopt 0.49 and
       transformers, but not Forkwright
"""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from samples import logits_of, record, sample_tokens, tiny_model
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

GROUP = 64


def linear_layers(model):
    return [(name, layer) for name, layer in model.named_modules() if name.endswith("_proj")]


def awq(stored, restored, _tokens):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=GROUP, w_bit=4, zero_point=True)
    for name, layer in linear_layers(stored.half()):
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(
            layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        stored.set_submodule(name, packed)
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
        restored.get_submodule(name).weight.data = weight.T
    return AwqConfig(q_group_size=GROUP).to_transformers_dict()


def gptq(stored, restored, tokens, **settings):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, inputs = QuantizeConfig(**settings, act_group_aware=False, offload_to_disk=False), {}
    for name, layer in linear_layers(restored):
        layer.register_forward_hook(lambda _, given, __, name=name: inputs.update({name: given[0]}))
    logits_of(restored, tokens)
    for name, layer in linear_layers(stored.half()):
        solver = GPTQ(layer, config)
        solver.quantizer.configure(perchannel=True)
        solver.add_batch(inputs[name], None)
        layer.weight.data, scales, zeros, members, *_ = solver.quantize()
        packed = TorchLinear(
            config.bits, config.group_size, config.sym, config.desc_act, *layer.weight.shape[::-1]
        )
        packed.pack_original(layer, scales, zeros, members)
        widened = deepcopy(packed).float()
        widened.post_init()
        restored.get_submodule(name).weight.data = widened.dequantize_weight().T
        if settings["format"] == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        stored.set_submodule(name, packed)
    return config.to_dict()


def compressed_tensors(stored, restored, _tokens, preset, attention=None, **changes):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["re:.*mlp.*_proj" if attention else "Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    groups = {"group_0": scheme}
    if attention:
        groups["group_1"] = preset_name_to_scheme(attention, ["re:.*self_attn.*_proj"])
    apply_quantization_config(stored.bfloat16(), QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for _, layer in linear_layers(stored):
        calibrate(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(stored)
    compressor.compress_model(stored)
    widened = deepcopy(stored)
    for _, layer in linear_layers(widened):
        if layer.weight_scale.itemsize > 1:
            layer.weight_scale.data = layer.weight_scale.float()
    deepcopy(compressor).decompress_model(widened)
    for name, layer in linear_layers(widened):
        restored.get_submodule(name).weight.data = layer.weight.data
    return compressor.quantization_config.model_dump(mode="json")


def calibrate(layer, arguments):
    """compressed-tensors leaves it to its callers to find each group's range."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = layer.weight.data
    if hasattr(layer, "weight_g_idx"):
        # The real order depends only on the inputs, so layers that share those share it.
        order = torch.randperm(weight.shape[1], generator=torch.manual_seed(0))
        weight, layer.weight_g_idx.data = weight[:, order], (order.argsort() // arguments.group_size).int()
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(0.05)
    global_scale = getattr(layer, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.data = generate_gparam(weight.min(), weight.max())
    shape = layer.weight_scale.shape
    lines, groups = shape if len(shape) == 2 else (1, 1)
    blocks = weight.reshape(lines, len(weight) // lines, groups, -1)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.data, layer.weight_zero_point.data = scales.view(shape), zeros.view(shape)


def block_fp8(stored, restored, _tokens):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(32, GROUP)))
    for name, layer in linear_layers(stored):
        weight, scales = Fp8Quantize(quantizer).convert({"layer.weight": layer.weight.data}).values()
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        layer.register_buffer("weight_scale_inv", scales)
        restored.get_submodule(name).weight.data = Fp8Dequantize(quantizer)._dequantize_one(
            weight, scales, torch.float32
        )
    return quantizer.quantization_config.to_dict()


def modelopt(stored, restored, tokens, preset, attention=None):
    """Returns a function that saves the checkpoint, since ModelOpt's exporter writes all of its files."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = deepcopy(getattr(mtq, preset)) | {"algorithm": "max"}
    if attention:
        settings = {entry["quantizer_name"]: entry for entry in getattr(mtq, attention)["quant_cfg"]}
        for name in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(settings[name] | {"quantizer_name": f"*self_attn{name}"})
    stored.config.architectures = [type(stored).__name__]
    mtq.quantize(stored, config, lambda model: model(torch.tensor([tokens])))

    def save(path):
        export_hf_checkpoint(stored, export_dir=path)
        for name, layer in linear_layers(stored):
            original = restored.get_submodule(name).weight
            original.data = modelopt_weight(layer, original.shape)

    return save


def modelopt_weight(layer, shape):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    weight, scale = layer.weight.data, layer.weight_scale
    if hasattr(layer, "weight_scale_2"):
        kind, settings = NVFP4QTensor, {"double_scale": layer.weight_scale_2, "block_sizes": {-1: 16}}
    elif weight.dtype == torch.uint8:
        kind, settings = MXFP4QTensor, {"block_sizes": {-1: 32}}
    else:
        kind, settings = MXFP8QTensor if scale.dtype == torch.uint8 else FP8QTensor, {}
    return kind(shape, torch.float32, weight).dequantize(scale=scale, **settings)


FORMATS = {
    "awq": awq,
    "gptq-4-act-order": partial(gptq, bits=4, group_size=32, sym=False, desc_act=True, format="gptq"),
    "gptq-4-v2": partial(gptq, bits=4, group_size=GROUP, sym=True, desc_act=False, format="gptq_v2"),
    "gptq-8": partial(gptq, bits=8, group_size=-1, sym=False, desc_act=False, format="gptq"),
    "fp8-tensor": partial(compressed_tensors, preset="FP8"),
    "fp8-channel": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "fp8-block": block_fp8,
    "w8a8": partial(compressed_tensors, preset="W8A8"),
    "w4a16-act-order": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32, actorder="group"),
    "w8a16": partial(compressed_tensors, preset="W8A16", strategy="group", group_size=GROUP),
    "mxfp4": partial(compressed_tensors, preset="MXFP4A16"),
    "nvfp4-and-mxfp8": partial(compressed_tensors, preset="NVFP4", attention="MXFP8A16"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-mixed": partial(modelopt, preset="MXFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG"),
}


def main(folder, model_name=None, *formats):
    model = AutoModelForCausalLM.from_pretrained(model_name) if model_name else tiny_model()
    tokens = sample_tokens(model_name)
    for name in formats or FORMATS:
        stored, restored, path = deepcopy(model), deepcopy(model), Path(folder, name)
        config = FORMATS[name](stored, restored, sample_tokens(model_name, "types"))
        if callable(config):
            config(path)
        else:
            stored.config.quantization_config = config
            stored.save_pretrained(path)
        (path / "generation_config.json").unlink()
        record(path, tokens, logits_of(restored, tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
