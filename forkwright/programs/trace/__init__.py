"""Traces: a program's run as a self-contained HTML page."""

from forkwright.programs.trace.trace import Trace, write_page

__all__ = ["Trace", "write_page"]
