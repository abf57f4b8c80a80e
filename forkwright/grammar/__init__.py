"""Constraints on generated text: JSON Schema, regular expressions, GBNF, Lark and choices."""

from forkwright.grammar.compiler import Compiler
from forkwright.grammar.grammar import Grammar
from forkwright.protocol.errors import GrammarError

__all__ = ["Compiler", "Grammar", "GrammarError"]
