"""Builds the Lark grammar of a schema graph, with a rule for each node."""

import json
from collections.abc import Callable
from typing import Any

from forkwright.grammar.engines.base import ITEM_SEPARATOR, KEY_SEPARATOR, GrammarSource
from forkwright.grammar.schema.forms import Array, Form, Literals, Number, Object, SchemaNode, String
from forkwright.grammar.schema.lark.definitions import Definitions, quoted, repeated
from forkwright.grammar.schema.lark.numbers import listed_regex, number_regex
from forkwright.grammar.schema.lark.objects import Members, object_options
from forkwright.grammar.schema.lark.strings import Strings
from forkwright.grammar.work import WorkBudget


def lark_source(root: SchemaNode, before: str, after: str, work: WorkBudget) -> GrammarSource:
    """The grammar for a value of `root`, between the literal texts `before` and `after`."""
    return LarkSerializer(work).value(root, before, after)


class LarkSerializer:
    """Writes values as JSON. A subclass may replace the strings, the keys and the separators."""

    def __init__(self, work: WorkBudget) -> None:
        self._definitions = Definitions()
        self._strings = self._keys = Strings(self._definitions, work)
        self._comma, self._colon = quoted(ITEM_SEPARATOR), quoted(KEY_SEPARATOR)
        self._names: dict[SchemaNode, str] = {}
        self._reached: list[SchemaNode] = []

    def value(self, root: SchemaNode, before: str, after: str) -> GrammarSource:
        return self.source(f"{quoted(before)} {self._use(root)} {quoted(after)}")

    def source(self, start: str) -> GrammarSource:
        """The grammar whose first rule is `start`, with a rule for each node that has been used."""
        self._definitions.define("start", [start])
        for node in self._reached:
            options = (option for form in node.forms for option in self._options(form))
            self._definitions.define(self._names[node], dict.fromkeys(options))
        may_hang = self._strings.may_hang or self._keys.may_hang
        return GrammarSource("lark", self._definitions.text(), may_hang=may_hang)

    def _use(self, node: SchemaNode) -> str:
        if node not in self._names:
            self._names[node] = self._definitions.new_name()
            self._reached.append(node)
        return self._names[node]

    def _options(self, form: Form) -> list[str]:
        match form:
            case Literals():
                return self._literals(form)
            case Number():
                return [self._definitions.terminal(f"/{number_regex(form)}/")]
            case String():
                return [self._strings.value(form)]
            case Array():
                return self._array(form)
            case Object():
                members = self._members(form, self._keys, lambda node: f"{self._colon} {self._use(node)}")
                return object_options(form, members, self._definitions)

    def _literals(self, form: Literals) -> list[str]:
        """Scalars share one terminal, because the parser's work grows with the number of terminals."""
        options = [self._literal(value, form) for value in form.values if isinstance(value, list | dict)]
        scalars = [self._scalar(value, form) for value in form.values if not isinstance(value, list | dict)]
        return [*options, self._definitions.terminal(" | ".join(scalars))] if scalars else options

    def _literal(self, value: Any, form: Literals) -> str:
        if isinstance(value, list):
            return f'"[" {f" {self._comma} ".join(self._literal(item, form) for item in value)} "]"'
        if isinstance(value, dict):
            pairs = (
                f"{self._name(name)} {self._colon} {self._literal(one, form)}" for name, one in value.items()
            )
            return f'"{{" {f" {self._comma} ".join(pairs)} "}}"'
        return self._definitions.terminal(self._scalar(value, form))

    def _scalar(self, value: Any, form: Literals) -> str:
        if isinstance(value, str):
            return self._strings.literal(value)
        return f"/{listed_regex(value, form)}/" if type(value) in (int, float) else quoted(json.dumps(value))

    def _name(self, name: str) -> str:
        return self._definitions.terminal(self._keys.literal(name))

    def _array(self, form: Array) -> list[str]:
        most = form.capacity
        options = ['"[" "]"'] * (not form.least)
        if not most:
            return options
        first, *others = [form.item(index) for index in range(int(min(max(len(form.prefix), 1), most)))]
        count = 1 + len(others)
        tail = ""
        if count < most:
            tail = repeated(f"{self._comma} {self._use(form.rest)}", max(form.least - count, 0), most - count)
        for index, node in reversed(list(enumerate(others, 1))):
            tail = self._definitions.rule(f"{self._comma} {self._use(node)} {tail}") + "?" * (
                index >= form.least
            )
        return [*options, f'"[" {self._use(first)} {tail} "]"']

    def _members(self, form: Object, keys: Strings, after_key: Callable[[SchemaNode], str]) -> Members:
        declared = {
            name: f"{self._definitions.terminal(keys.literal(name))} {after_key(node)}"
            for name, node in form.members.items()
            if node.forms
        }
        patterns = [pattern for pattern, _ in form.patterned]
        undeclared = [
            f"{keys.undeclared_name(pattern, list(form.members), [] if pattern else patterns)}"
            f" {after_key(node)}"
            for pattern, node in [*form.patterned, (None, form.rest)]
            if node.forms
        ]
        rule = self._definitions.rule(" | ".join(undeclared)) if undeclared else None
        return Members(declared, rule, self._comma)
