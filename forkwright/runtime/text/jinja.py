"""Renders a chat template as transformers' `apply_chat_template` does, without the second that it takes to
import. The tests compare the two, in their output and in what they offer to a template.
"""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.runtime.text.messages import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names under which templates look for a message's reasoning."""


class JinjaTemplate:
    def __init__(self, tokenizer: TokenizerData) -> None:
        source = tokenizer.chat_template or ""
        self._sources = source if isinstance(source, dict) else {"default": source}
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._named_tokens = tokenizer.named_tokens
        self._compile: Callable[[str], Template] = cache(sandbox().from_string)

    def render(self, messages: list[Message], /, **options: Any) -> str:
        name = "tool_use" if options.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise TemplateError(f"it has templates named {', '.join(self._sources)}, but no default")
        variables = self._defaults | self._named_tokens | options
        return self._compile(self._sources[name]).render(variables, messages=list(map(_as_shown, messages)))


def sandbox() -> ImmutableSandboxedEnvironment:
    """A template comes with the model, so it is untrusted code."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=_now, dict=_DictBuilder(), namespace=_PublicNamespace
    )
    return environment


def _as_shown(message: Message) -> Message:
    """Without empty values, and with its reasoning under both of the usual names."""
    shown = {key: value for key, value in message.items() if value is not None}
    if key := next((key for key in REASONING_KEYS if key in shown), None):
        return {"thinking": shown[key]} | shown | {"reasoning_content": shown[key]}
    return shown


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML. Templates pass these parameters by name and by position."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only writes its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write"), [], [], body, lineno=line)

    def _write(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictBuilder:
    """Stands in for the class `dict`, whose unbound methods would get around the sandbox."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(Namespace):
    """A namespace answers for any attribute that it holds, so it must hold none that Python looks for."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute cannot start with an underscore, as {name!r} does")
        super().__setitem__(name, value)
