"""Reads a model's config, for the tuned decoder or else for the general path. This imports transformers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from forkwright.hub.files import is_gguf, read_object
from forkwright.hub.gguf import read_header
from forkwright.protocol.errors import ModelError
from forkwright.runtime.models.architecture import Architecture, read_architecture
from forkwright.runtime.models.families.config import UnsupportedSetting
from forkwright.runtime.models.families.table import TUNED_TYPES
from forkwright.runtime.models.general.model import GeneralModel
from forkwright.runtime.models.gguf.config import read_config
from forkwright.runtime.models.gguf.tensors import Gguf
from forkwright.runtime.models.quantized.schemes import take_index
from forkwright.runtime.models.weights import Index, index_safetensors


class Description(NamedTuple):
    model: Architecture | GeneralModel
    weight_index: Index = index_safetensors


def describe(name: str, config_files: list[Path]) -> Description:
    if is_gguf(name):
        header = read_header(config_files)
        with _errors_naming(name):
            architecture = read_architecture(read_config(header))
        return Description(architecture, Gguf(architecture).index)
    fields = read_object(config_files[0])
    with _errors_naming(name):
        index = take_index(name, fields)
        return Description(_model_of(fields), index)


def _model_of(fields: dict[str, Any]) -> Architecture | GeneralModel:
    """For the tuned decoder if it can run the model, and otherwise for the general path."""
    try:
        return read_architecture(fields)
    except ModelError as error:
        refusal = error
    from forkwright.runtime.models.general import classes, probe  # transformers takes seconds to import.

    text = fields.get("text_config")
    text_type = text.get("model_type") if isinstance(text, dict) else None
    for model_type in (str(fields.get("model_type")), str(text_type or fields.get("model_type"))):
        if model_type not in TUNED_TYPES:
            return probe.probe(classes.read_config(fields), f"{model_type} is not a tuned family")
    # transformers would run a tuned family's config even if it had to ignore the setting that was refused.
    if isinstance(refusal, UnsupportedSetting):
        with suppress(ModelError):
            if classes.declares(config := classes.read_config(fields), refusal.field):
                return probe.probe(config, str(refusal))
    raise refusal


@contextmanager
def _errors_naming(model: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot run the model {model!r}: {error}") from error.__cause__
