"""Identifies a model by the contents of its files, so that its name and its place do not matter."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forkwright.hub.disk_cache import DiskCache, file_identity
from forkwright.hub.files import gguf_files, is_gguf, local_folder

_MODEL_FILES = re.compile(
    r".*\.safetensors|(generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|vocab\.json|merges\.txt"
    r"|added_tokens\.json|special_tokens_map\.json|chat_template\.(jinja|json)"
)
_OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
_STORED_DIGEST_BYTES = 2**22


def content_digests(files: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return sorted(pool.map(_content_digest, files))


def weight_digests(model: str) -> list[str]:
    return content_digests(file for file in model_files(model) if file.suffix in (".safetensors", ".gguf"))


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
