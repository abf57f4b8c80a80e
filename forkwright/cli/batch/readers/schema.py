"""The value of `--schema`: a JSON Schema file, or `FILE.py:CLASS`."""

from pathlib import Path
from typing import Any

from forkwright.cli.batch.readers.text import read_json
from forkwright.programs.loading import load_type
from forkwright.protocol.errors import InputError


def names_class(source: str) -> bool:
    return source.endswith(".py") or ".py:" in source


def load_schema(source: str, encoding: str | None = None) -> Any:
    if names_class(source):
        return load_type(source)
    schema = read_json(Path(source), encoding)
    if not isinstance(schema, dict | bool):
        raise InputError(f"{source} is not a JSON Schema, which is an object")
    return schema
