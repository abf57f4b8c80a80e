"""Have llama.cpp convert and quantize models, and record what they compute.

usage: python -m tests.formats.make_gguf FOLDER [MODEL TYPE...]    without a model, tiny ones of each family
needs: llama.cpp's source folder and its gguf-py on PYTHONPATH, its programs on PATH, llama-cpp-python
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from conversion import get_model_class
from huggingface_hub import snapshot_download
from llama_cpp import Llama
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.formats.samples import logits_of, record, sample_tokens, tiny_model
from tests.runtime.models import families

SMALL = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 9}
GRANITE = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0], "long_factor": [4.0, 5.0, 6.0]}

FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA_3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
        "max_position_embeddings": 65536,
        "tie_word_embeddings": False,
    },
    "mistral": {"sliding_window": None},
    "mixtral": EXPERTS,
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 1e3}},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 4, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {
        "rope_parameters": LONG_ROPE | {"rope_theta": 1e4},
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
    },
    "gemma2": GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
}

# The decoder's own tiny models, made smaller and without the settings that GGUF has no key for.
NARROW = SMALL | {"vocab_size": 48}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 3}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 3, "time_step_limit": [0.0, 1e30]}
DELTA_NET = {"linear_key_head_dim": 4, "linear_value_head_dim": 2, "head_dim": 8}
DELTA_NET |= {"rope_parameters": families.MROPE | {"partial_rotary_factor": 0.75}}
FEW_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 4}
TOP_2 = {"num_experts_per_tok": 2}
GEMMA_4 = {"head_dim": 4, "global_head_dim": 16}
DECODER_FAMILIES = {
    "mistral3": ("mistral3", {"head_dim": 8}),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 6, "num_hidden_layers": 1}),
    "qwen3_vl_moe": ("qwen3_vl_moe", FEW_EXPERTS | TOP_2 | {"head_dim": 6, "num_hidden_layers": 1}),
    "qwen3_5": ("qwen3_5", DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        DELTA_NET | FEW_EXPERTS | TOP_2 | {"shared_expert_intermediate_size": 6},
    ),
    "gemma4_moe": ("gemma4", GEMMA_4 | FEW_EXPERTS | {"num_key_value_heads": 2}),
    "gemma4": ("gemma4_text", GEMMA_4 | {"hidden_size_per_layer_input": 2, "vocab_size_per_layer_input": 48}),
    "gpt_oss": ("gpt_oss", EXPERTS | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}),
    "granitehybrid_moe": ("granitemoehybrid", MAMBA | EXPERTS | {"shared_intermediate_size": 6}),
    "granitehybrid": ("granitemoehybrid", MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 8}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "moe_intermediate_size": 4},
    ),
    "lfm2": ("lfm2", {"intermediate_size": 20, "conv_bias": False}),
    "lfm2_moe": ("lfm2_moe", FEW_EXPERTS | TOP_2 | {"routed_scaling_factor": 1.0}),
}
CONVERTER_OPTIONS = {"qwen3_5_moe": {"fuse_gate_up_exps": True}, "lfm2": {"fuse_qkv": True}}

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def convert(source, architecture, path, kind="BF16", options=(), **overrides):
    converter = get_model_class(architecture)
    converter = type("Converter", (converter,), {"model_arch": converter.model_arch, **overrides})
    file_type = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    converter(Path(source), file_type, path, model_name=path.stem, **dict(options)).write()


def quantize_and_record(source, path, kind, tokens):
    subprocess.run(["llama-quantize", source, path, kind], check=True, capture_output=True)
    model = Llama(str(path), n_ctx=512, logits_all=True, verbose=False)
    model.eval(tokens)
    record(path, tokens, torch.tensor(model.scores[: len(tokens)]))


def make_family(folder, scratch, family):
    """It has no tokenizer, and its weights are not rounded, so transformers gives the exact answer."""
    model, source, path = family_model(family), scratch / family, folder / f"{family}.gguf"
    model.save_pretrained(source)
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    if as_published := AS_PUBLISHED.get(family):
        as_published(config, tensors, model)
    (source / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, source / "model.safetensors"
    )
    vocabulary = {"model": {"vocab": list(range(NARROW["vocab_size"]))}, "added_tokens": []}
    (source / "tokenizer.json").write_text(json.dumps(vocabulary))
    if family == "mistral3":
        convert(source, type(model).__name__, path, write=write_ministral)
    else:
        # transformers' defaults would make the converter take a dense Nemotron for one with experts.
        options = {"hparams": config} if family == "nemotron_h" else CONVERTER_OPTIONS.get(family, {})
        convert(source, type(model).__name__, path, options=options, set_vocab=lambda _: None)
    record(path, sample_tokens(None), logits_of(model, sample_tokens(None)))


def write_ministral(converter):
    converter.impl.set_vocab = lambda: None
    converter.impl.write()


def family_model(family):
    if family in FAMILIES:
        return tiny_model(family, **SMALL | FAMILIES[family])
    model_type, changes = DECODER_FAMILIES[family]
    model = families.tiny_model(model_type, **NARROW | changes)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    return model


def add_prediction_layer(config, tensors, model):
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    tensors["mtp.fc.weight"] = torch.ones(16, 32)
    tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(16)


def transpose_experts(config, tensors, model):
    for name, stack in model.state_dict().items():
        if ".experts." in name:
            tensors[name] = stack.mT


def pack_experts(config, tensors, model):
    """Give both the checkpoint and the model random MXFP4 experts."""
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name, stack in model.state_dict().items():
        if ".experts." in name and name.endswith("_proj"):
            groups = (len(stack), stack.shape[2], stack.shape[1] // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(121, 124, groups, dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales))
            del tensors[name]


def name_granites_layers(config, tensors, model):
    config["layer_types"] = families.FAMILIES["granitemoehybrid"]["layer_types"]


def make_nemotron_dense(config, tensors, model):
    config |= {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}
    for field in ("layers_block_type", "n_routed_experts", "num_experts_per_tok"):
        del config[field]


# The converter expects checkpoints as their makers published them, which is not how transformers saves them.
AS_PUBLISHED = {
    "qwen3_5": add_prediction_layer,
    "qwen3_5_moe": add_prediction_layer,
    "qwen3_vl_moe": transpose_experts,
    "gpt_oss": pack_experts,
    "granitehybrid": name_granites_layers,
    "granitehybrid_moe": name_granites_layers,
    "nemotron_h": make_nemotron_dense,
}


def make_chat_model(folder, scratch):
    """Some widths are not multiples of 256, so that llama-quantize mixes types as it does in real files."""
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        ["the 12 then 12"] * 2,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(scratch)
    model = tiny_model(hidden_size=256, intermediate_size=32, head_dim=8, vocab_size=len(tokenizer))
    model.save_pretrained(scratch)
    convert(scratch, "LlamaForCausalLM", scratch / "chat.gguf", "F16", get_vocab_base_pre=lambda *_: "smollm")
    quantize_and_record(scratch / "chat.gguf", folder / "q4_k_m.gguf", "Q4_K_M", sample_tokens(None))


def main(folder, model_name=None, *kinds):
    with TemporaryDirectory() as scratch:
        if model_name:
            source, whole = (
                snapshot_download(model_name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]),
                Path(scratch, "whole.gguf"),
            )
            convert(source, AutoConfig.from_pretrained(source).architectures[0], whole)
            for kind in kinds:
                quantize_and_record(
                    whole,
                    Path(folder, f"{Path(model_name).name}.{kind}.gguf"),
                    kind,
                    sample_tokens(model_name),
                )
            return
        make_chat_model(Path(folder), Path(scratch))
        for family in FAMILIES | DECODER_FAMILIES:
            make_family(Path(folder), Path(scratch), family)
        Path(folder, "split").mkdir(exist_ok=True)
        split = [
            "llama-gguf-split",
            "--split-max-tensors",
            "8",
            f"{folder}/qwen3.gguf",
            f"{folder}/split/qwen3",
        ]
        subprocess.run(split, check=True, capture_output=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
