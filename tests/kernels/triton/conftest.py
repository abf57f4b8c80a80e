from importlib.util import find_spec

# Triton reads TRITON_INTERPRET when it is imported, so `cases` only ever runs in a process of its own.
collect_ignore_glob = ["cases"] if find_spec("triton") else ["*"]
