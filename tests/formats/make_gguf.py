"""Have llama.cpp convert and quantize models, and record what they compute.

usage: make_gguf.py FOLDER [MODEL TYPE...]    without a model, tiny random ones of each family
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
from samples import logits_of, record, sample_tokens, tiny_model
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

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

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def convert(source, architecture, path, kind="BF16", **overrides):
    converter = get_model_class(architecture)
    converter = type("Converter", (converter,), {"model_arch": converter.model_arch, **overrides})
    converter(Path(source), gguf.LlamaFileType[f"MOSTLY_{kind}"], path, model_name=path.stem).write()


def quantize_and_record(source, path, kind, tokens):
    subprocess.run(["llama-quantize", source, path, kind], check=True, capture_output=True)
    model = Llama(str(path), n_ctx=512, logits_all=True, verbose=False)
    model.eval(tokens)
    record(path, tokens, torch.tensor(model.scores[: len(tokens)]))


def make_family(folder, scratch, family):
    """It has no tokenizer, and its weights are not rounded, so transformers gives the exact answer."""
    model, path = tiny_model(family, **SMALL | FAMILIES[family]), folder / f"{family}.gguf"
    model.save_pretrained(scratch / family)
    vocabulary = {"model": {"vocab": list(range(model.config.vocab_size))}, "added_tokens": []}
    (scratch / family / "tokenizer.json").write_text(json.dumps(vocabulary))
    convert(scratch / family, type(model).__name__, path, set_vocab=lambda _: None)
    record(path, sample_tokens(None), logits_of(model, sample_tokens(None)))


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
        for family in FAMILIES:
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
