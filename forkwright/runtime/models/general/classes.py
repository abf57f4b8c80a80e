"""Finds the class in transformers that runs a config. A checkpoint's own code is never imported."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from forkwright.protocol.errors import ModelError

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def read_config(fields: Mapping[str, Any]) -> Any:
    config_class, fields = _config_class(fields), deepcopy(dict(fields))
    del fields["model_type"]
    if "text_config" in config_class.sub_configs and "text_config" not in fields and "hidden_size" in fields:
        # Left at the top, the text model's settings would give way to the class's defaults.
        fields["text_config"] = {
            name: value for name, value in fields.items() if name not in config_class.sub_configs
        }
    try:
        config = config_class.from_dict(config_class._decode_special_floats(fields))
    except Exception as error:  # transformers' validators share no base class.
        raise ModelError(f"its config is not valid: {error}") from error
    if config.is_encoder_decoder:
        raise ModelError("it is an encoder-decoder model, and only decoders are supported")
    return config


def find_model_class(config: Any) -> Any:
    if config.get_text_config().model_type == "gpt_neo":
        # The probe would refuse it too, but merely importing its code fetches kernels from the hub.
        raise ModelError("GPT-Neo does not use transformers' attention interface")
    mappings: tuple[Any, ...] = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
    classes = {each.__name__: each for mapping in mappings if (each := mapping.get(type(config), None))}
    named = str((config.architectures or [""])[0])
    if named in classes:
        return classes[named]
    # A model that came out before transformers had it may name its class otherwise.
    if classes and (not named or named.endswith(_GENERATING)):
        return next(iter(classes.values()))
    raise ModelError(f"its architecture, {named or config.model_type}, is not a causal language model")


def declares(config: Any, setting: str) -> bool:
    """Whether transformers reads a setting for this kind of model. It keeps, and ignores, any other."""
    return setting == "rope_type" or setting in type(config.get_text_config()).__dataclass_fields__


def _config_class(fields: Mapping[str, Any]) -> Any:
    model_type, names = fields.get("model_type"), fields.get("architectures")
    if not isinstance(model_type, str):
        raise ModelError("its config is not valid: it has no model_type")
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    # Some models, such as Kimi K2, have a type of their own but name another model's class.
    name = str(names[0]) if names and isinstance(names, list) else model_type
    for known_type, known_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name == known_name:
            return CONFIG_MAPPING[known_type]
    raise ModelError(
        f"transformers {transformers.__version__} does not have its architecture, {name}, "
        "and a checkpoint's own code is never run"
    )
