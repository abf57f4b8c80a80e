import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forkwright.grammar import Compiler, GrammarError, cache
from forkwright.grammar.engines import ENGINES, compile_worker
from forkwright.protocol.errors import InputError

SUMS = 'root ::= sum "."\nsum ::= sum "+" digit | digit\ndigit ::= [1-4]\n'


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"a|ab|abc", ["a", "ab", "abc"], ["", "abcd"]),
        (r"^\d{2}-a_c$", ["12-a_c"], ["1-a_c", "١٢-a_c"]),
        (r"(🦔|🧭){2}", ["🦔🧭"], ["🦔"]),
        (r"x\S", ["xy"], ["x "]),
        (r"([ab]{2})-\1", ["ab-ab"], ["ab-ba"]),
        (r"(?=.*\d)[a1]{2}", ["a1"], ["aa"]),
    ],
)
def test_a_pattern_means_the_same_to_every_engine(compilers, generate, engine, pattern, valid, invalid):
    grammar = compilers(engine).regex(pattern)
    assert [text for text in valid + invalid if grammar.accepts(text)] == valid
    for seed in range(3):
        assert re.fullmatch(pattern, generate(grammar.guide(), seed=seed))


@pytest.mark.parametrize("engine", ENGINES)
def test_options_are_literal_and_may_start_one_another(compilers, engine):
    options = ["up\ndown", "(a|b)*", 'x\\y "z"', "card", "card lost", "", "<|im_end|>"]
    grammar = compilers(engine).choice(options)
    assert [text for text in [*options, "a", "card "] if grammar.accepts(text)] == options


@pytest.mark.parametrize("engine", ["auto", "xgrammar"])
@pytest.mark.parametrize(
    ("text", "valid", "invalid"), [(SUMS, "1+2+4.", "1+."), ('root ::= "(" root ")" | "x"', "((x))", "((x)")]
)
def test_grammars_may_recur(compilers, generate, engine, text, valid, invalid):
    grammar = compilers(engine).ebnf(text)
    assert grammar.accepts(valid)
    assert not grammar.accepts(invalid)
    assert grammar.accepts(generate(grammar.guide(close_within=12), likes=["(", "+"], budget=12))


@pytest.mark.parametrize(
    ("kind", "constraint"),
    [
        ("regex", "([k-m]{2}"),
        ("regex", "(a{1000}){1000}"),
        ("regex", 3),
        ("choice", []),
        ("choice", "ab"),
        ("ebnf", "root ::= missing"),
        ("ebnf", "root ::= root"),
        ("ebnf", 'start ::= "a"'),
    ],
)
def test_a_bad_constraint_is_refused(compiler, kind, constraint):
    with pytest.raises(GrammarError):
        getattr(compiler, kind)(constraint)


def test_a_compilation_that_hangs_ends_only_itself(compilers):
    with pytest.raises(GrammarError, match="too complex"):
        compilers("outlines").regex("[ab]*a[ab]{40}")
    assert compilers("outlines").regex("[ab]{2}").accepts("ab")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_compilation_cannot_take_a_gibibyte():
    with compile_worker._memory_limit(), pytest.raises(MemoryError):
        bytes(2**30)
    assert len(bytes(2**30)) == 2**30


@pytest.fixture
def counting(vocabulary, monkeypatch):
    """A compiler, and the list of the texts that it has built."""
    compiler, built = Compiler(vocabulary), []
    build = compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *key: built.append(key[1]) or build(*key))
    yield compiler, built
    compiler.close()


def test_threads_share_one_compilation(counting):
    compiler, built = counting
    start = threading.Barrier(8)

    def ask(_):
        start.wait()
        return compiler.regex("[a-c]{3}")

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(ask, range(8)))) == 1
    assert built == ["[a-c]{3}"]


def test_a_refusal_is_cached_for_a_while(counting, monkeypatch):
    compiler, built = counting

    def refusal():
        with pytest.raises(GrammarError) as caught:
            compiler.json_schema({"type": "whole"})
        return caught.value

    first, second = refusal(), refusal()
    assert (str(second), second.keyword, second.pointer) == (str(first), "type", "/type")
    assert second is not first
    assert len(built) == 1
    monkeypatch.setattr(cache, "REFUSAL_SECONDS", 0)
    refusal()
    assert len(built) == 2


def test_preparing_changes_no_answer(compiler):
    compiler.prepare(ebnf=True)
    assert compiler.ebnf(SUMS) is compiler.ebnf(SUMS)
    assert compiler.ebnf(SUMS).accepts("1.")


def test_an_engine_is_known_by_name(vocabulary):
    with pytest.raises(InputError, match="llguidance"):
        Compiler(vocabulary, "guess")
