"""Reads context-free grammars, in llama.cpp's GBNF or in Lark, into sources for the grammar engines."""

from forkwright.grammar.ebnf.sources import grammar_sources

__all__ = ["grammar_sources"]
