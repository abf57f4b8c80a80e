"""Triton chooses its interpreter when it is imported, so `cases` is only ever run in a process of its own."""

from importlib.util import find_spec

collect_ignore_glob = ["cases"] if find_spec("triton") else ["*"]
