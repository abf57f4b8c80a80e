"""Compiles constraints to grammars: enforces size limits, picks a grammar engine and caches the results."""

import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

from forkwright.grammar.cache import GrammarCache
from forkwright.grammar.calls import CallLayout, CallSyntax
from forkwright.grammar.calls.plans import call_plans, calls_text
from forkwright.grammar.ebnf import grammar_sources
from forkwright.grammar.engines import ENGINES, load_engine
from forkwright.grammar.engines.base import NO_TEXT, FatalCompileError, GrammarEngine, GrammarSource, Matcher
from forkwright.grammar.engines.compile_worker import CompileWorkerPool
from forkwright.grammar.grammar import Grammar
from forkwright.grammar.masks import is_empty
from forkwright.grammar.patterns import literal, translate
from forkwright.grammar.reader import Reader, TextReader
from forkwright.grammar.schema.plan import plans, schema_text
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer import load_tokenizer
from forkwright.protocol.errors import ConstraintError, GrammarError, InputError
from forkwright.protocol.tools import ToolSpec

MAX_BYTES = 1_000_000

_MAX_IN_PROCESS_CHARACTERS = 32_000
"""A longer source is compiled in a compile worker first."""
_MAX_IN_PROCESS_PROPERTIES = 32
"""So is a regex with more Unicode properties, each of which takes llguidance about a millisecond."""

_AUTO_ENGINES = {
    "schema": ("llguidance", "xgrammar"),
    "tool list": ("llguidance", "xgrammar"),
    "regex": ("llguidance", "outlines"),
    "choice": ("llguidance", "outlines"),
    "grammar": ("llguidance", "xgrammar"),
}
"""The engines that `engine="auto"` tries for each kind of constraint, in order."""


class Compiler:
    """Compiles JSON Schemas, regular expressions, GBNF, Lark and choices for one model's vocabulary.

    Create one with `Compiler.for_model`, and call `close` when done. Its methods are thread-safe, and the 128
    most recently used grammars are cached. A constraint that is malformed, too large or too complex raises
    `GrammarError`.
    """

    def __init__(self, vocabulary: Vocabulary, engine: str = "auto") -> None:
        if engine != "auto" and engine not in ENGINES:
            raise InputError(f"the grammar engine must be auto, {', '.join(ENGINES)}, not {engine!r}")
        self._vocabulary = vocabulary
        self._engine_name = engine
        self._engines: dict[str, GrammarEngine] = {}
        self._locks = {name: threading.Lock() for name in ENGINES}
        self._workers = CompileWorkerPool(vocabulary)
        self._cache = GrammarCache()
        self._for_syntax: dict[Vocabulary, Compiler] = {}

    @classmethod
    def for_model(cls, name: str, engine: str = "auto") -> Self:
        """Create a compiler from a model's tokenizer, without loading its weights.

        `name` is a Hugging Face Hub name, a local folder or a GGUF file. `engine` is `"llguidance"`,
        `"xgrammar"`, `"outlines"`, or `"auto"` to pick one for each constraint. Raises `ModelError` if the
        tokenizer cannot be loaded, and `InputError` for an unknown engine.
        """
        tokenizer, config = load_tokenizer(str(name))
        return cls(Vocabulary(tokenizer, tokenizer.size, config["eos_token_id"]), engine)

    def json_schema(self, schema: dict[str, Any] | bool, *, declared_only: bool = False) -> Grammar:
        """Compile a grammar for JSON that is valid under `schema`, a JSON Schema of drafts 4 to 2020-12.

        The JSON has the whitespace of `json.dumps`. With `declared_only`, an object that declares
        `properties` gets no other properties unless its schema asks for them, as with `additionalProperties`
        or `patternProperties`.

        Raises `GrammarError` if the schema cannot be enforced. Where one keyword is at fault, the error's
        `keyword` and `pointer` locate it.
        """
        return self._grammar("schema", schema_text(schema), declared_only)

    def regex(self, pattern: str) -> Grammar:
        """Compile a grammar for text that `pattern`, in Python's syntax, matches from start to end.

        Look-around, back-references and word boundaries cannot be masked, so they are checked when the text
        is complete. Raises `GrammarError` if the pattern is invalid or too complex.
        """
        return self._grammar("regex", pattern)

    def ebnf(self, text: str) -> Grammar:
        """Compile a grammar in llama.cpp's GBNF, which starts at `root`, or in Lark, which starts at `start`.

        The first rule decides which: GBNF defines it with `::=`, and Lark with `:`. Left recursion is
        allowed. Raises `GrammarError` if the grammar is invalid or too complex.
        """
        return self._grammar("grammar", text)

    def choice(self, options: Sequence[str]) -> Grammar:
        """Compile a grammar for exactly one of `options`, each of which is literal text.

        Raises `GrammarError` unless `options` is a list of one or more strings.
        """
        if isinstance(options, str) or not options or not all(isinstance(option, str) for option in options):
            raise GrammarError("a choice needs a list of one or more strings")
        return self._grammar("choice", json.dumps(list(options), ensure_ascii=False))

    def calls(self, tools: Sequence[ToolSpec], layout: CallLayout | CallSyntax) -> Grammar:
        """Internal to the runtime: compile a grammar for calls of `tools` in a model's call format."""
        compiler = self._syntax_compiler(layout) if isinstance(layout, CallSyntax) else self
        return compiler._grammar("tool list", calls_text(tools, layout))

    def prepare(self, ebnf: bool = False) -> None:
        """Warm up, so that the first compilation does not wait for one-time setup.

        This builds the vocabulary's tables, loads the grammar engine and starts a compile worker process.
        With `ebnf=True` it also loads the fallback engine for GBNF, which takes several seconds. Calling it
        is optional.
        """
        self._vocabulary.build_tables()
        for engine in self._candidates("grammar") if ebnf else self._candidates("schema")[:1]:
            self._engine(engine)
            self._workers.prepare(engine)

    def close(self) -> None:
        """Stop the idle compile workers and clear the cache. Grammars already compiled remain usable."""
        self._workers.close()
        self._cache.clear()
        for compiler in list(self._for_syntax.values()):
            compiler.close()

    def _syntax_compiler(self, syntax: CallSyntax) -> "Compiler":
        """Only llguidance takes such a grammar, and no other may write the syntax's control tokens."""
        vocabulary = self._vocabulary.showing(tuple(syntax.markers()))
        if vocabulary is self._vocabulary and "llguidance" in self._candidates("tool list"):
            return self
        return self._for_syntax.setdefault(vocabulary, Compiler(vocabulary, "llguidance"))

    def _grammar(self, kind: str, text: str, declared_only: bool = False) -> Grammar:
        if not isinstance(text, str):
            raise GrammarError(f"the {kind} must be a string, not {type(text).__name__}")
        try:
            if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
                raise GrammarError(f"the {kind} is too large: it has over {MAX_BYTES} bytes")
        except UnicodeEncodeError:
            raise GrammarError(f"the {kind} holds a lone surrogate") from None
        return self._cache.get((kind, text, declared_only), lambda: self._build(kind, text, declared_only))

    def _candidates(self, kind: str) -> tuple[str, ...]:
        return _AUTO_ENGINES[kind] if self._engine_name == "auto" else (self._engine_name,)

    def _build(self, kind: str, text: str, declared_only: bool) -> Grammar:
        """Try each engine with each plan, and return the first grammar that compiles."""
        errors: dict[tuple[str, GrammarSource], str] = {}
        for engine in self._candidates(kind):
            for source, reader in _plans(kind, text, declared_only, engine):
                try:
                    if (engine, source) not in errors:
                        return Grammar(self._compile(engine, source), reader, self._vocabulary)
                except FatalCompileError as error:
                    if kind != "grammar":  # Its engines are slow on different grammars, so try both.
                        raise GrammarError(str(error)) from None
                    errors[engine, source] = str(error)
                except (GrammarError, ConstraintError) as error:
                    errors[engine, source] = f"{engine} refuses the {kind}: {str(error)[:500]}"
        raise GrammarError(
            next(iter(errors.values()), f"{engine} cannot take this {kind}: use the engine auto")
        )

    def _compile(self, engine: str, source: GrammarSource) -> Matcher:
        if _needs_worker(engine, source):
            self._workers.run(engine, source)
        matcher = self._engine(engine).compile(source)
        if is_empty(matcher.mask()):
            raise FatalCompileError(NO_TEXT)
        return matcher

    def _engine(self, name: str) -> GrammarEngine:
        with self._locks[name]:
            if name not in self._engines:
                self._engines[name] = load_engine(name, self._vocabulary)
            return self._engines[name]


def _needs_worker(engine: str, source: GrammarSource) -> bool:
    """Whether compiling could hang or crash, and so must be tried in a compile worker first.

    Only llguidance limits its own work, and its limits cover neither stack depth nor automaton intersection.
    """
    return engine != "llguidance" or source.may_hang or len(source.text) > _MAX_IN_PROCESS_CHARACTERS


def _plans(kind: str, text: str, declared_only: bool, engine: str) -> Iterator[tuple[GrammarSource, Reader]]:
    """The (engine source, reader) pairs that can enforce a constraint, most precise mask first."""
    trusted = engine == "llguidance"
    if kind == "schema":
        yield from plans(text, trusted, declared_only)
    elif kind == "tool list":
        yield from call_plans(text, trusted)
    elif kind == "regex":
        pattern = translate(text, whole=True)
        checked = None if pattern.exact and trusted else text
        may_hang = pattern.text.lower().count("\\p{") > _MAX_IN_PROCESS_PROPERTIES
        yield (
            GrammarSource("regex", pattern.text, may_hang=may_hang),
            TextReader([pattern.example.encode()], checked),
        )
    elif kind == "choice":
        options = sorted(dict.fromkeys(json.loads(text)), key=len)
        yield (
            GrammarSource("regex", "|".join(map(literal, options))),
            TextReader([one.encode() for one in options]),
        )
    else:
        yield from ((source, TextReader()) for source in grammar_sources(text, engine))
