"""Translates a GGUF file's metadata into the fields of a `config.json`."""

from forkwright.hub.gguf import Header
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.gguf.blocks import is_readable
from forkwright.runtime.models.gguf.families import GGUF_FAMILIES, GgufFamily
from forkwright.runtime.models.gguf.metadata import Fields, Metadata
from forkwright.runtime.models.gguf.rope import rope_parameters

_FIELDS = {
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "feed_forward_length": "intermediate_size",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}

# Zero turns these off, where for the others it stands for the default.
_LIMITS = {
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}

_COUNTS = (
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.key_length_swa",
    "block_count",
    "embedding_length",
    "expert_count",
    "nextn_predict_layers",
    "rope.dimension_count",
)


def read_config(header: Header) -> Fields:
    metadata = Metadata(header)
    if (name := metadata.architecture) not in GGUF_FAMILIES:
        raise ModelError(
            f"its architecture, {name}, is not supported in GGUF (supported: {', '.join(GGUF_FAMILIES)})"
        )
    _check_storage(header)
    try:
        _check_counts(Metadata(header))  # A copy, since checking a key does not apply it.
        fields = _common_fields(metadata, GGUF_FAMILIES[name])
        fields |= GGUF_FAMILIES[name].more_fields(fields, metadata)
        metadata.check_all_read()
    except KeyError as error:
        raise ModelError(f"its metadata or tensors give no {error.args[0]}") from error
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"its metadata is not valid: {error}") from error
    return fields


def _common_fields(metadata: Metadata, family: GgufFamily) -> Fields:
    fields = metadata.renamed({**_FIELDS, **family.keys})
    fields |= {field: metadata[key] for key, field in _LIMITS.items() if key in metadata}
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    if metadata.stored("attention.rope_pattern"):
        fields["no_rope_layers"] = list(map(int, metadata.per_layer("attention.rope_pattern")))
    rope = rope_parameters(metadata, fields["head_dim"])
    return fields | {
        "model_type": family.model_type,
        "num_hidden_layers": metadata.layers,
        "vocab_size": metadata.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
        "attention_bias": metadata.has_tensor(".attn_output.bias"),
        "mlp_bias": metadata.has_tensor(".ffn_down.bias"),
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get(
            "original_max_position_embeddings", fields["max_position_embeddings"]
        ),
        # Some families' defaults lie outside a smaller vocabulary. The tokenizer has the real ones.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _check_storage(header: Header) -> None:
    if "prism.hadamard.version" in header.metadata:
        raise ModelError("prism.hadamard.version is not supported: the file's weights are rotated")
    for kind in {entry.kind for entry in header.tensors.values()}:
        if not is_readable(kind):
            raise ModelError(f"tensors of type {kind.name} are not supported")


def _check_counts(metadata: Metadata) -> None:
    """Refuse absurd counts early, since memory is allocated from them before shapes are checked."""
    limit = max([len(metadata.tensors), *(max(entry.shape) for entry in metadata.tensors.values())])
    for key in _COUNTS:
        if not 0 <= metadata.get(key, 0) <= limit:
            raise ModelError(f"it is damaged: {key} is {metadata[key]}, which its tensors cannot fit")
