"""From a constraint to a grammar: limits, the choice of engine, and the cache."""

import json
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Self

from forkwright.grammar.calls import CallLayout, call_plans, calls_text
from forkwright.grammar.engines import ENGINES, load_engine
from forkwright.grammar.engines.base import NO_TEXT, FinalRefusal, GrammarEngine, GrammarSource, Matcher
from forkwright.grammar.engines.compile_worker import CompileWorkerPool
from forkwright.grammar.grammar import Grammar
from forkwright.grammar.masks import is_empty
from forkwright.grammar.patterns import literal, respell
from forkwright.grammar.reader import Reader, TextReader
from forkwright.grammar.schema.plan import plans, schema_text
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.errors import ConstraintError, GrammarError, InputError
from forkwright.protocol.tools import ToolSpec

MAX_BYTES = 1_000_000
CACHED_GRAMMARS = 128

_SAFE_CHARACTERS = 32_000

_AUTOMATIC = {
    "schema": ("llguidance", "xgrammar"),
    "tool list": ("llguidance", "xgrammar"),
    "regex": ("llguidance", "outlines"),
    "choice": ("llguidance", "outlines"),
    "grammar": ("xgrammar",),
}


class Compiler:
    """Compiles constraints for one vocabulary. Each method may be called from any thread."""

    def __init__(self, vocabulary: Vocabulary, engine: str = "auto") -> None:
        if engine != "auto" and engine not in ENGINES:
            raise InputError(f"the grammar engine must be auto, {', '.join(ENGINES)}, not {engine!r}")
        self._vocabulary = vocabulary
        self._chosen = engine
        self._engines: dict[str, GrammarEngine] = {}
        self._locks = {name: threading.Lock() for name in ENGINES}
        self._trials = CompileWorkerPool(vocabulary)
        self._cached = lru_cache(CACHED_GRAMMARS)(self._build)

    @classmethod
    def for_model(cls, name: str, engine: str = "auto") -> Self:
        """A compiler for the tokenizer of a model on the hub, in a folder or in a GGUF file."""
        tokenizer, config = load_tokenizer(str(name))
        return cls(Vocabulary(tokenizer, len(tokenizer), config["eos_token_id"]), engine)

    def json_schema(self, schema: dict[str, Any] | bool, *, declared_only: bool = False) -> Grammar:
        """JSON that meets a schema of drafts 4 to 2020-12.

        With `declared_only`, an object that declares properties gets others only if it speaks of them.
        """
        return self._grammar("schema", schema_text(schema), declared_only)

    def regex(self, pattern: str) -> Grammar:
        """Text that the pattern matches from end to end."""
        return self._grammar("regex", pattern)

    def ebnf(self, text: str) -> Grammar:
        """Text of the rule `root`, in EBNF as llama.cpp's GBNF spells it."""
        return self._grammar("grammar", text)

    def choice(self, options: Sequence[str]) -> Grammar:
        """Exactly one of the options."""
        if isinstance(options, str) or not options or not all(isinstance(option, str) for option in options):
            raise GrammarError("a choice needs a list of one or more strings")
        return self._grammar("choice", json.dumps(list(options), ensure_ascii=False))

    def calls(self, tools: Sequence[ToolSpec], layout: CallLayout) -> Grammar:
        """Calls of these tools, as one model family spells them. For the runtime, not for users."""
        return self._grammar("tool list", calls_text(tools, layout))

    def prepare(self, ebnf: bool = False) -> None:
        """Does now what a first request would wait for. For EBNF that takes seconds, and so is optional."""
        self._vocabulary.build_tables()
        for engine in dict.fromkeys(self._candidates(kind)[0] for kind in ("schema", *["grammar"] * ebnf)):
            self._engine(engine)
            self._trials.prepare(engine)

    def close(self) -> None:
        """Stops the helper process and empties the cache. Grammars go on working."""
        self._trials.close()
        self._cached.cache_clear()

    def _grammar(self, kind: str, text: str, declared_only: bool = False) -> Grammar:
        if not isinstance(text, str):
            raise GrammarError(f"the {kind} must be a string, not {type(text).__name__}")
        try:
            if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
                raise GrammarError(f"the {kind} is too large: it has over {MAX_BYTES} bytes")
        except UnicodeEncodeError:
            raise GrammarError(f"the {kind} holds a lone surrogate") from None
        return self._cached(kind, text, declared_only)

    def _candidates(self, kind: str) -> tuple[str, ...]:
        return _AUTOMATIC[kind] if self._chosen == "auto" else (self._chosen,)

    def _build(self, kind: str, text: str, declared_only: bool) -> Grammar:
        refusals: dict[tuple[str, GrammarSource], str] = {}
        for engine in self._candidates(kind):
            for source, reader in _plans(kind, text, declared_only, trusted=engine == "llguidance"):
                try:
                    if (engine, source) not in refusals:
                        return Grammar(self._compile(engine, source), reader, self._vocabulary)
                except FinalRefusal as error:
                    raise GrammarError(str(error)) from None
                except (GrammarError, ConstraintError) as error:
                    refusals[engine, source] = f"{engine} refuses the {kind}: {str(error)[:500]}"
        raise GrammarError(next(iter(refusals.values())))

    def _compile(self, engine: str, source: GrammarSource) -> Matcher:
        if _is_risky(engine, source):
            self._trials.run(engine, source)
        matcher = self._engine(engine).compile(source)
        if is_empty(matcher.mask()):
            raise FinalRefusal(NO_TEXT)
        return matcher

    def _engine(self, name: str) -> GrammarEngine:
        with self._locks[name]:
            if name not in self._engines:
                self._engines[name] = load_engine(name, self._vocabulary)
            return self._engines[name]


def _is_risky(engine: str, source: GrammarSource) -> bool:
    """llguidance bounds its own work, but neither its stack nor its intersections of automata."""
    if engine != "llguidance" or source.kind == "ebnf" or len(source.text) > _SAFE_CHARACTERS:
        return True
    return source.kind == "json_schema" and ('"pattern' in source.text or '"multipleOf"' in source.text)


def _plans(
    kind: str, text: str, declared_only: bool, trusted: bool
) -> Iterator[tuple[GrammarSource, Reader]]:
    if kind == "schema":
        yield from plans(text, trusted, declared_only)
    elif kind == "tool list":
        yield from call_plans(text, trusted)
    elif kind == "regex":
        pattern = respell(text, whole=True)
        checked = None if pattern.exact and trusted else text
        yield GrammarSource("regex", pattern.text), TextReader([pattern.example.encode()], checked)
    elif kind == "choice":
        options = sorted(dict.fromkeys(json.loads(text)), key=len)
        yield (
            GrammarSource("regex", "|".join(map(literal, options))),
            TextReader([one.encode() for one in options]),
        )
    else:
        yield GrammarSource("ebnf", text), TextReader()
