"""What decides an engine's results: the model's files, and some of the runtime's options.

A batch records this fingerprint, and resumes only on an engine that has the same. A server reports its own.
"""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from forkwright.hub.disk_cache import DiskCache, file_identity
from forkwright.hub.files import gguf_files, is_gguf, local_folder
from forkwright.runtime.options import RuntimeOptions

NEUTRAL_OPTIONS = {
    "adapters",  # A request that names none runs on the base model.
    "draft",
    "host_cache_tokens",
    "kv_cache_tokens",
    "pipeline_parallel",
    "prefix_cache",
    "step_tokens",
    "threads",
}
"""The options that change only speed and capacity. Any other is taken to change results."""

_MODEL_FILES = re.compile(
    r".*\.safetensors|(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt"
    r"|added_tokens\.json|special_tokens_map\.json|chat_template\.(jinja|json)"
)
_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
_STORED_DIGEST_BYTES = 2**22
_DEFAULT_KERNELS = {"cpu": "cpu", "cuda": "triton"}


def fingerprint(model: str, options: RuntimeOptions) -> dict[str, Any]:
    """Call it once the model has loaded, so that a model from the hub is in the cache."""
    with ThreadPoolExecutor() as pool:
        digests = sorted(pool.map(_content_digest, model_files(model)))
    # A model that only the replicas of a Ray cluster have is identified by its name.
    return {"model": hashlib.sha256(repr(digests or model).encode()).hexdigest()} | result_flags(options)


def result_flags(options: RuntimeOptions) -> dict[str, Any]:
    """The options that can change a result, by flag. Naming a default is no change."""
    from forkwright.runtime.models.devices import device_name

    device = device_name(options).partition(":")[0]
    kernels = options.kernels or _DEFAULT_KERNELS.get(device, "reference")
    values = vars(options) | {
        "device": device,
        "kernels": kernels,
        "activations": options.activations or "int8",
    }
    return {f"--{name.replace('_', '-')}": values[name] for name in values if name not in NEUTRAL_OPTIONS}


def model_files(model: str) -> list[Path]:
    """The model's weights, configs and tokenizer, as far as they are on this machine."""
    name = str(Path(model).expanduser()) if model.startswith("~/") else model
    if not is_gguf(name):
        return _folder_files(folder) if (folder := local_folder(name)) and folder.is_dir() else []
    steps = name.split("/", 2)
    if len(steps) == 3 and not Path(name).exists() and (folder := local_folder("/".join(steps[:2]))):
        name = str(folder / steps[2])
    return gguf_files(name) if Path(name).is_file() else []


def _folder_files(folder: Path) -> list[Path]:
    # `tokenizer.json` replaces the older files, which the hub's cache may or may not hold.
    unused = _OLDER_TOKENIZER_FILES if (folder / "tokenizer.json").is_file() else ()
    files = (file for file in folder.iterdir() if _MODEL_FILES.fullmatch(file.name) and file.is_file())
    return [file for file in files if file.name not in unused]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _content_digest(path: Path) -> str:
    """The hub's cache names a large file by its SHA-256, which saves reading it. So does the start cache."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    if blob.stat().st_size < _STORED_DIGEST_BYTES:
        return file_digest(path)
    cache = DiskCache.from_environment()
    name = cache.name("digest", ["sha256", file_identity(path)])
    if (digest := cache.load(name, str)) is None:
        cache.store(name, digest := file_digest(path))
    return digest
