"""Adapters that give llguidance, XGrammar and outlines-core one matcher interface."""

from pkgutil import resolve_name

from forkwright.grammar.engines.base import GrammarEngine
from forkwright.grammar.vocabulary import Vocabulary

ENGINES = {"llguidance": "LLGuidanceEngine", "xgrammar": "XGrammarEngine", "outlines": "OutlinesEngine"}


def load_engine(name: str, vocabulary: Vocabulary) -> GrammarEngine:
    """Import and create the named engine. The import is lazy because xgrammar imports torch."""
    engine: GrammarEngine = resolve_name(f"{__name__}.{name}:{ENGINES[name]}")(vocabulary)
    return engine
