"""One matcher interface, and an adapter for each grammar engine."""

from pkgutil import resolve_name

from forkwright.grammar.engines.base import GrammarEngine
from forkwright.grammar.vocabulary import Vocabulary

ENGINES = {"llguidance": "LLGuidanceEngine", "xgrammar": "XGrammarEngine", "outlines": "OutlinesEngine"}


def load_engine(name: str, vocabulary: Vocabulary) -> GrammarEngine:
    """Engines are imported on first use, because xgrammar brings torch with it."""
    engine: GrammarEngine = resolve_name(f"{__name__}.{name}:{ENGINES[name]}")(vocabulary)
    return engine
