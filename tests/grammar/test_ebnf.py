"""GBNF and Lark: which texts a grammar accepts, and which grammars are refused."""

import itertools
import random

import pytest

from forkwright.grammar import GrammarError

EDIT_SCRIPT = r"""
// One or more edits, each a header and its lines.
start: "BEGIN" LF edit+ "END" LF?
edit: "new " path LF added+ -> creation
    | "drop " path LF
path: /(.+)/
added: "+" /(.*)/ LF
%import common.LF
"""
LISTS = r"""
%import common.ESCAPED_STRING -> TEXT
%import common (WS, SIGNED_INT)
%ignore WS
?start: "[" [start ("," start)*] "]" | TEXT | SIGNED_INT
"""


def accepted(grammar, texts):
    return [text for text in texts if grammar.accepts(text)]


@pytest.mark.parametrize("engine", ["llguidance", "xgrammar"])
@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        ('root ::= "tea" tail "."\ntail ::= | "pot"', ["tea.", "teapot."], ["tea"]),
        ('root ::= ("a" | | "b") ("c" |) ()', ["", "ac", "b"], ["ab"]),
        (r'root ::= "green\x20coffee"', ["green coffee"], ["greenȌoffee"]),
        (r'root ::= "\[\]\"\\\t\r\n\-\xe9\u65e5a\U0001F375\x00\x7f"', ['[]"\\\t\r\n-é日a🍵\0\x7f'], [""]),
        ('root ::= "te" .', ["tea", "te\n", "te🍵"], ["te", "teas"]),
        ('root ::= a.a.* "!"\na ::= "a"', ["a-a!", "a-a!?!"], ["aa!"]),
        (r"root ::= [^a-cé\x20\]]", ["d", "è", "🍵", "\n"], ["b", "é", " ", "]"]),
        (r"root ::= [-+] [a^-] [\x41-\x43b#] [z-a0]", ["-^B0", "+-#0"], [",aA0", "+aDb", "+aAm"]),
        ('root ::= "ab"{2} "c"{ 1 , 2 } "d"{2,} "e"{0}', ["ababcdd", "ababccddd"], ["abbcdd", "ababcdde"]),
        ('root ::= "a"{2}{1,2} "b"+?', ["aa", "aaaabb"], ["aaa"]),
        (
            '# a: b\r\nroot ::= # c\r\n "#:" | # d\r\n (2nd\r\n true)\r\n2nd ::= "x"\rtrue ::= "\n"',
            ["#:", "x\n"],
            ["x"],
        ),
        ('\ufeffroot ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= [a-z]+ "ing" | "(" root ")"', ["singing", "((king))"], ["ing", "(sing"]),
        ('root ::= ("ab" | "a") "bc" root?', ["abc", "abbcabc"], ["ab"]),
        ('root ::= "<|im_end|>"', ["<|im_end|>"], [""]),
        # xgrammar's spellings.
        ('root ::= my_rule.1\n  "!"\n  | "?"\nmy_rule.1 ::= "a"{1, -1} (= "!")', ["aa!", "?"], ["a", "a!!"]),
        (r'root ::= "\'\e\f" [\.\^] [^]', ["'\x1b\f^\n"], ["'\x1b\f^"]),
    ],
)
def test_gbnf_has_the_language_that_llama_cpp_gives_it(compilers, engine, text, valid, invalid):
    assert accepted(compilers(engine).ebnf(text), valid + invalid) == valid


def test_macros_go_to_xgrammar(compilers):
    text = 'root ::= "#" Regex("[0-9]+")'
    assert accepted(compilers("auto").ebnf(text), ["#12", "#"]) == ["#12"]
    with pytest.raises(GrammarError, match="llguidance cannot take this grammar"):
        compilers("llguidance").ebnf(text)


def test_a_branch_that_cannot_end_is_never_started(compiler, generate):
    grammar = compiler.ebnf('root ::= "a" endless | "a" [z-a] | "b"\nendless ::= "a" endless')
    assert generate(grammar.guide(), likes=["a"]) == "b"


def test_right_recursion_may_run_deep(compiler):
    grammar = compiler.ebnf('root ::= [^<] root | "<" tag | ""\ntag ::= [^/] root')
    assert grammar.after("word <b> " * 400).accepts("the end")
    assert not grammar.accepts("a </b>")


@pytest.mark.parametrize(
    "text",
    [
        'root ::= (text | "<b>" root "</b>")*\ntext ::= [^<]+',
        'root ::= item root | ""\nitem ::= text | "<b>" root "</b>"\ntext ::= [^<] text | [^<]',
        'root ::= item*\nitem ::= [^<]+ | "<b>" item* "</b>"',
        'root ::= (word " "?)+ ("<b>" root "</b>")?\nword ::= [a-z]+',
    ],
)
def test_nested_loops_may_run_long(compilers, text):
    grammar = compilers("llguidance").ebnf(text)
    assert grammar.after("some words " * 300).accepts("and <b>the end</b>")
    assert not grammar.accepts("a <b>b")


def random_rules(rng):
    """Three rules, each a list of alternatives of (symbol, operator) pairs."""
    symbols, operators = ["root", "x", "y", '"a"', '"b"', '"ab"', "[ab]"], ["", "", "", "?", "*", "+"]
    return {
        name: [
            [(rng.choice(symbols), rng.choice(operators)) for _ in range(rng.randrange(4))]
            for _ in range(rng.randint(1, 3))
        ]
        for name in symbols[:3]
    }


def short_texts(rules, longest):
    """The grammar's texts up to a length, computed as a fixed point."""
    texts = {'"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}, "[ab]": {"a", "b"}} | dict.fromkeys(
        rules, frozenset()
    )

    def expand(sequence):
        found = {""}
        for symbol, operator in sequence:
            for repeats in range(longest if operator in ("*", "+") else 1):
                longer = {a + b for a in found for b in texts[symbol] if len(a + b) <= longest}
                found = found | longer if repeats or operator in ("?", "*") else longer
        return found

    while (grown := texts | {name: set().union(*map(expand, rules[name])) for name in rules}) != texts:
        texts = grown
    return texts["root"]


def test_random_grammars_keep_their_language(compiler):
    candidates = ["".join(text) for length in range(5) for text in itertools.product("ab", repeat=length)]
    for seed in range(40):
        rules = random_rules(random.Random(seed))
        text = "\n".join(
            f"{name} ::= " + " | ".join(" ".join(map("".join, sequence)) for sequence in alternatives)
            for name, alternatives in rules.items()
        )
        if expected := short_texts(rules, 4):
            assert set(accepted(compiler.ebnf(text), candidates)) == expected, text


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        (EDIT_SCRIPT, ["BEGIN\nnew a b\n+x\n+\ndrop c\nEND"], ["BEGIN\nEND", "BEGIN\nnew a\nEND"]),
        (LISTS, ['[ "a\\"", [-1]]', "[]"], ["[1,]"]),
        ('# root ::= "a"\nstart: "root ::= " /<a>~\\// ("0".."9")~2', ["root ::= <a>~/12"], ["a"]),
        ('start[suffix="::="]: /.*/', ["a::="], ["a"]),
        ('start: "n=" %json {"type": "integer", "title": "<\\"~"}', ["n=3"], ["n=x"]),
        (
            'start: p::0x0\np::_: "" %if is_ones([0:2])\n | "a" p::set_bit(0) %if bit_clear(0)\n'
            ' | "b" p::set_bit(1) %if bit_clear(1)',
            ["ab", "ba"],
            ["aa"],
        ),
    ],
)
def test_lark_is_read_too(compiler, text, valid, invalid):
    assert accepted(compiler.ebnf(text), valid + invalid) == valid


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= a\r\n\r\na ::= "x" b', "GBNF error at line 3, column 11: the rule 'b' is not defined"),
        ('root ::= ("a"\nb ::= "b"', "line 1, column 10: the parenthesis is not closed"),
        ('root ::= "a")', "closes nothing"),
        ('root ::= "a', "the string is not closed"),
        ("root ::= [a", "the character class is not closed"),
        (r'root ::= "\q"', r"unknown escape \\q"),
        (r'root ::= "\u12"', "too few hex digits"),
        (r'root ::= "\ud83c"', "no Unicode character"),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,2}', "minimum, 3, is above its maximum, 2"),
        ('root ::= "a"{,2}', "expected a repetition"),
        ('root := "a"', "GBNF error at line 1"),
        ('main ::= "a"', "no rule named root"),
        ('root ::= "a" root', "matches no text"),
        ("root ::= <think> .*", "token references are not supported"),
        ("root ::= !<[2]>*", "token references are not supported"),
        ("root ::= ExcludeToken(5)", "token references are not supported"),
        ('root ::= "a"{0,99999999999999999999999}', "the limit is 1000000"),
        ('root ::= "b" | ("a"{2000}){2000}', "needs over 100000 characters"),
        ('root ::= a{100}\na ::= b{100}\nb ::= "a"{100}', "needs over 100000 characters"),
        pytest.param("root ::= " + "." * 100_001, "over 100000 items", id="many items"),
        ('start: "a"\n  <|im_start|>', "Lark error at line 2, column 3: token references"),
        ("start: <[0-9]>", "token references are not supported"),
        ('start: T\nT: ~"a"', "control tokens"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: /./', "'allow_invalid_utf8' is not supported"),
        ('start[stop="."]: /.*/', "the option stop is not supported"),
        ("start[capture, max_tokens=3]: /.*/", "the option max_tokens is not supported"),
        ("start: A\n%import .local.A", "Unknown common regex"),
        ('start: "a" b', r"at 1\(\d+\): unknown name"),
        ("start: /(a{ 2000 }){ 2000 }/", "repeats more than 100000 items"),
        ('start: %json {"pattern": "(a{2000}){2000}"}', "repeats more than 100000 items"),
        ("start: A~2000\nA: /a{2000}/", "needs over 100000 characters"),
    ],
)
def test_a_refusal_names_its_cause(compiler, text, cause):
    with pytest.raises(GrammarError, match=cause):
        compiler.ebnf(text)
