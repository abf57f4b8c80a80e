"""Grammars for tool calls, in whatever syntax a model writes them.

`plans` analyses the tools' schemas. Calls that are JSON objects (`CallLayout`) need nothing more. For a
`CallSyntax`, `lark` writes the grammar, and `translator` turns the text into those JSON objects as it grows,
so that one set of checks and one parser serve every syntax.
"""

from forkwright.grammar.calls.syntax import CallLayout, CallSyntax

__all__ = ["CallLayout", "CallSyntax"]
