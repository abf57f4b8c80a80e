"""Writes the Lark grammar for calls in a `CallSyntax`."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from forkwright.grammar.calls.strings import BareKeys, PythonStrings, RawStrings
from forkwright.grammar.calls.syntax import WORDS, CallSyntax, Keywords, Wrapper, any_of
from forkwright.grammar.engines.base import GrammarSource
from forkwright.grammar.schema.forms import Array, Form, Literals, Number, Object, SchemaNode, String
from forkwright.grammar.schema.lark.definitions import quoted, repeated
from forkwright.grammar.schema.lark.numbers import number_regex
from forkwright.grammar.schema.lark.objects import Members, object_options
from forkwright.grammar.schema.lark.values import LarkSerializer
from forkwright.grammar.work import WorkBudget

_MOST_UNORDERED_KEYS = 32
"""Each takes one of the 64 bits that llguidance has for an object's state."""


def argument_forms(node: SchemaNode) -> list[Object]:
    """The forms of a tool's arguments. An object that the schema lists becomes a form of its own."""
    listed = [value for form in node.forms if isinstance(form, Literals) for value in form.values]
    return [*(form for form in node.forms if isinstance(form, Object)), *map(_exactly, listed)]


def kinds_of(nodes: Iterable[SchemaNode]) -> set[str]:
    return {kind for node in nodes for form in node.forms for kind in form.kinds}


class CallSerializer(LarkSerializer):
    """Keys may come in any order, since templates write them as they are given, or sorted."""

    def __init__(self, syntax: CallSyntax, work: WorkBudget) -> None:
        super().__init__(work)
        self._syntax = syntax
        notation, keywords, definitions = syntax.notation, syntax.keywords, self._definitions
        self._comma, self._colon = self._one_of(notation.commas), self._one_of(notation.colons)
        if quote := notation.raw_quote:
            self._strings = RawStrings(definitions, work, Wrapper(quote, quote))
            self._keys = BareKeys(definitions, work, "", ":{}<")
        elif notation.has_python_strings:
            self._strings = self._keys = PythonStrings(definitions, work)
        self._texts: dict[Wrapper, RawStrings] = {}
        if keywords:
            openings = [wrapper.opening for wrapper in keywords.texts]
            self._texts = {one: RawStrings(definitions, work, one, openings) for one in keywords.texts}
            reserved = keywords.after_key + ("" if keywords.before_key else syntax.endings[0][0])
            self._keywords = BareKeys(definitions, work, keywords.before_key, reserved)

    def calls(self, arguments: dict[str, SchemaNode]) -> GrammarSource:
        syntax = self._syntax
        call = self._definitions.rule(" | ".join(self._call(name, node) for name, node in arguments.items()))
        others = repeated(f"{self._one_of(syntax.separators)} {call}", 0, (syntax.most or 1) - 1)
        source = self.source(f"{quoted(syntax.before)} {call} {others} {quoted(syntax.after)}")
        others_may_hang = [self._keywords, *self._texts.values()] if syntax.keywords else []
        return source._replace(may_hang=source.may_hang or any(one.may_hang for one in others_may_hang))

    def _call(self, name: str, node: SchemaNode) -> str:
        syntax = self._syntax
        before, after = self._one_of(syntax.before_name), self._one_of(syntax.after_name)
        head = self._definitions.terminal(f"{before} {quoted(name)} {after}")
        ending = self._one_of(syntax.endings)
        if not (keywords := syntax.keywords):
            return f"{head} {self._use(node)} {ending}"
        options = []
        for form in map(_unordered, argument_forms(node)):
            members = self._arguments(form, keywords)._replace(opening=head, closing=ending)
            options += object_options(form, members, self._definitions)
        return " | ".join(options)

    def _arguments(self, form: Object, keywords: Keywords) -> Members:
        members = self._members(form, self._keywords, lambda node: self._wrapped(node, keywords))
        return members._replace(comma=self._one_of(keywords.separators))

    def _wrapped(self, node: SchemaNode, keywords: Keywords) -> str:
        """A rule for an argument's value in its wrapper."""
        opening, closing = map(quoted, keywords.value)
        if not self._texts or "string" not in kinds_of([node]):
            return f"{opening} {self._use(node)} {closing}"
        terminals = [one for form in node.forms for one in self._whole_values(form, keywords)]
        options = [self._definitions.terminal(" | ".join(terminals))]
        if containers := [one for form in node.forms for one in _containers(form)]:
            texts = self._texts.get(keywords.value)
            if texts and (strings := [form for form in node.forms if isinstance(form, String)]):
                # The lexer cannot follow a string and a container at once, so a check decides.
                node.checked |= all(one.least or one.most < math.inf or one.all_patterns for one in strings)
                options.append(texts.starting_with_bracket())
            else:
                options.append(f"{opening} {self._use(SchemaNode(node.terms, containers))} {closing}")
        return self._definitions.rule(" | ".join(options))

    def _whole_values(self, form: Form, keywords: Keywords) -> Iterator[str]:
        """The form's strings and scalars, with their wrappers. As terminals they may start alike."""
        opening, closing = map(quoted, keywords.value)
        if isinstance(form, String):
            yield from (texts.value(form) for texts in self._texts.values())
        elif isinstance(form, Number):
            yield f"{opening} /{number_regex(form)}/ {closing}"
        elif isinstance(form, Literals):
            for value in form.values:
                if isinstance(value, str):
                    yield from (texts.literal(value) for texts in self._texts.values())
                elif not isinstance(value, list | dict):
                    yield f"{opening} {self._scalar(value, form)} {closing}"

    def _options(self, form: Form) -> list[str]:
        return super()._options(_unordered(form) if isinstance(form, Object) else form)

    def _scalar(self, value: Any, form: Literals) -> str:
        if self._syntax.notation.has_python_words and (value is None or isinstance(value, bool)):
            return self._one_of([word for word, meaning in WORDS.items() if meaning == json.dumps(value)])
        return super()._scalar(value, form)

    def _one_of(self, texts: Iterable[str]) -> str:
        return self._definitions.terminal(f"/{any_of(texts, has_id=True)}/") if any(texts) else '""'


def _unordered(form: Object) -> Object:
    """Free the order of the form's required keys. It is changed in place, for the reader to see too."""
    if len(form.required) <= _MOST_UNORDERED_KEYS:
        form.sequences = [[name] for name in form.required]
    return form


def _containers(form: Form) -> list[Form]:
    if not isinstance(form, Literals):
        return [form] if isinstance(form, Array | Object) else []
    return [_listed(value) for value in form.values if isinstance(value, list | dict)]


def _listed(value: Any) -> Literals:
    return Literals([value], [json.dumps(value, ensure_ascii=False)])


def _exactly(value: dict[str, Any]) -> Object:
    members = {name: SchemaNode(({"const": one},), [_listed(one)]) for name, one in value.items()}
    return Object(members, list(members), [], SchemaNode((False,)), 0, len(members), [], [list(members)])
