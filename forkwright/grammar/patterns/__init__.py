"""Reads regular expressions, and writes them out for the grammar engines and for the checks."""

from forkwright.grammar.patterns.matching import compile_pattern
from forkwright.grammar.patterns.translation import ANY_CHARACTER, Pattern, literal, translate

__all__ = ["ANY_CHARACTER", "Pattern", "compile_pattern", "literal", "translate"]
