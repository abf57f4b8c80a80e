"""Finds a model's files in a local folder or on the Hugging Face Hub.

A model that is in the hub's cache stays at the revision that is there, and the hub is asked only for files
that the cache lacks. The cache's documented layout is read directly, as its client is slow to import.
"""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from forkwright.protocol.errors import ModelError

_HUB_NAME = re.compile(r"(?!.*--)[\w.-]+(/[\w.-]+)?")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") and not Path(model).is_dir()


def cached_revision(model: str) -> str | None:
    """The commit of a hub model that is in the hub's cache."""
    if _is_folder(model) or not _HUB_NAME.fullmatch(model):
        return None
    try:
        revision = (_repository(model) / "refs" / "main").read_text(errors="replace")
    except OSError:
        return None
    return revision if re.fullmatch("[0-9a-f]{40}", revision) else None


def local_folder(model: str) -> Path | None:
    """The folder with those of the model's files that are on this machine."""
    if _is_folder(model):
        return Path(model)
    revision = cached_revision(model)
    return _repository(model) / "snapshots" / revision if revision else None


def is_known(model: str, file: str) -> bool:
    """Whether the model's file is on this machine, or is known not to exist. A GGUF file may come later."""
    if revision := cached_revision(model):
        places = ("snapshots",) if is_gguf(file) else ("snapshots", ".no_exist")
        return any((_repository(model) / place / revision / file).is_file() for place in places)
    return _is_folder(model)


def find_file(model: str, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    if is_known(model, file) and (folder := local_folder(model)):
        return folder / file if (folder / file).is_file() else None
    return _download(model, file)


def gguf_files(model: str) -> list[Path]:
    """The file that `model` names, or all the parts of a split one, downloaded if need be."""
    names = [model]
    if part := _PART.search(model):
        names = [_PART.sub(f"-{index + 1:05}-of-{part[1]}", model) for index in range(int(part[1]))] or names
    return [_gguf_file(name) for name in names]


def _gguf_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    steps = name.split("/", 2)
    may_be_remote = len(steps) == 3 and steps[0] and not Path(name).parent.is_dir()
    path = find_file("/".join(steps[:2]), steps[2]) if may_be_remote else None
    if path is None:
        raise ModelError(f"Cannot find the model {name!r}: there is no such file, or it is out of reach")
    return path


def _is_folder(model: str) -> bool:
    return bool(model) and Path(model).is_dir()


def _repository(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")


def _download(model: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError

    # A folder's files must be of one revision. A GGUF file stands alone, and may be newer than the others.
    revision = None if is_gguf(file) else cached_revision(model)
    try:
        return Path(hf_hub_download(model, file, revision=revision))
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
