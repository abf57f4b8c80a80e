"""Finds a model's files in a local folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from forkwright.protocol.errors import ModelError


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") and not Path(model).is_dir()


def find_file(model: str, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    if model and Path(model).is_dir():
        path = Path(model, file)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(model, file))
    except EntryNotFoundError:
        return None
    except HFValidationError:
        raise ModelError(f"Cannot find the model {model!r}: it is neither a folder nor a hub name") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot get the model {model!r} from a folder or from the hub: {reason}") from error


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"Cannot read {path}: it is not a JSON object")
    return value
