"""A program's run as one self-contained page."""

from forkwright.programs.trace.trace import Trace, write_page

__all__ = ["Trace", "write_page"]
