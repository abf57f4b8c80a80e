"""Regular expressions: other dialects' spellings, and the size limit."""

import itertools
import random
import re

import pytest

from forkwright.grammar import GrammarError
from forkwright.grammar.patterns import compile_pattern


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)(?(1)(a{2000}){2000}|b)", "repeats more than"),
        (r"(a)?(?(1)b|(a{2000}){2000})", "repeats more than"),
        (r"(?<!(a{2000}){2000})b", "repeats more than"),
        (r"(?>(a{2000}){2000}+){0}", "repeats more than"),
        (r"(a{40000})\1{9000}", "repeats more than"),
        ("(?:" * 30 + "a" + ")+" * 30, "repeats more than"),
        ("(?:" * 30 + "a" + "){1,2}" * 30, "repeats more than"),
        pytest.param(
            f"[{''.join(map(chr, range(0x4E00, 0x6000, 2)))}]{{2000}}", "repeats more than", id="class"
        ),
        (r"(?x)(a{ 2000 }){ 2000 }", "verbose mode"),
        ("(?x:(a{2#\n000}){2#\n000})", "verbose mode"),
        (r"(a{2000})(?1){2000}", "not a valid regular expression"),
        (r"\u{110000}", "above 10FFFF"),
        (r"(?=\p{Nothing})", "not a valid regular expression"),
    ],
)
def test_a_pattern_is_refused_wherever_it_stands(compiler, pattern, cause):
    with pytest.raises(GrammarError, match=cause):
        compiler.regex(pattern)
    for schema in {"pattern": pattern}, {"patternProperties": {pattern: {}}}:
        with pytest.raises(GrammarError, match=cause) as caught:
            compiler.json_schema(schema)
        assert caught.value.keyword in schema


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^\u{1F375}$", "🍵", "u"),
        (r"^(?!\u{1F370})[\u{1F370}-\u{1F37F}]$", "🍵", "🍰"),
        (r"^\ud83c\udf75$", "🍵", "🍰"),
        (r"^\ud83c[\udf71-\udf7f]$", "🍵", "🍰"),
        (r"^\x{e9}\pL$", "éa", "é1"),
        (r"^(?<x>[ab])\k<x>$", "aa", "ab"),
        (r"^a[^]$", "ab", "a"),
        (r"^(?=a)a{e<=1}$", "a{e<=1}", "b"),
        ("(?x)(a{2000#{\n}){2000#{\n}", "a{2000}{2000}", "a"),
    ],
)
def test_masks_and_checks_read_a_spelling_alike(compiler, pattern, valid, invalid):
    assert list(filter(compiler.regex(pattern).accepts, [valid, invalid])) == [valid]
    grammar = compiler.json_schema({"type": "string", "pattern": pattern})
    assert grammar.accepts(f'"{valid}"')
    assert not grammar.accepts(f'"{invalid}"')


def random_pattern(rng, depth):
    atoms = ["a", "B", ".", "[^a]", r"[\db-]", r"\W", r"\b", "^", "$", r"\1", "(?<=a)", "(?!)", r"\{1}"]
    if not depth:
        return rng.choice(atoms)
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    opening = rng.choice(["(", "(", "(?:", "(?i:", "(?s:", "(?m:", "(?x: ", "(?=", "(?!", "(?(1)"])
    repeat = rng.choice(["", "", "?", "*", "+?", "{2}", "{,2}"])
    return rng.choice([f"{opening}{first}|{second}){repeat}", f"{opening}{first}){second}", first + second])


def test_a_schema_counts_its_patterns_together(compiler):
    properties = {str(n): {"pattern": f"(?=a{{{90_000 + n}}})"} for n in range(1000)}
    with pytest.raises(GrammarError, match="too many steps"):
        compiler.json_schema({"properties": properties})


def test_checks_match_what_python_matches():
    texts = ["".join(text) for length in range(4) for text in itertools.product("ab1\n", repeat=length)][1:]
    rng = random.Random(0)
    for _ in range(300):
        pattern = "(a)?" + random_pattern(rng, 2)
        ours, theirs = compile_pattern(pattern), re.compile(pattern)
        assert list(filter(ours.fullmatch, texts)) == list(filter(theirs.fullmatch, texts)), pattern
