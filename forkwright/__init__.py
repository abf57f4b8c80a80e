"""Forkwright: a runtime for LLM programs.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a client needs no
torch and the command line starts quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
