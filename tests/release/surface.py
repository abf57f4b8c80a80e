"""Describes the public surface of the installed Forkwright, as a list of facts about each name.

A later version is compatible if it has all of these facts, and requires no argument that it did not.
This file also runs under the release that is being recorded, so it avoids internal names where it can.
"""

import asyncio
import dataclasses
import inspect
import re
import typing
from types import SimpleNamespace

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

import forkwright as fw
from forkwright import grammar
from forkwright.cli import app as cli
from forkwright.protocol import leases
from forkwright.server.app import create_app
from forkwright.server.service import Service

REQUIRES = "requires "
GRAMMAR_METHODS = {
    "Compiler": ["for_model", "json_schema", "regex", "ebnf", "choice", "prepare", "close"],
    "Grammar": ["accepts"],
}
# Users receive instances of these, so their constructors are private.
NOT_CONSTRUCTED = {"Call", "Forks", "Program", "Result", "State", "Tool", "Trace"}
OPERATOR = re.compile("__(a?enter|a?exit|call|contains|[gs]etitem|i?add|iter|len)__")


def describe():
    return {**python_names(), **commands(), **http(), **wire()}


def incompatibilities(released, current):
    """One line for each thing that worked in `released` and does not in `current`."""
    for name, facts in released.items():
        if name not in current:
            yield f"{name} is missing"
            continue
        for fact in facts:
            if fact not in current[name] and not fact.startswith(REQUIRES):
                yield f"{name} has lost: {fact}"
        for fact in current[name]:
            if fact not in facts and fact.startswith(REQUIRES):
                yield f"{name} now {fact}"


def python_names():
    surface = {}
    for name in fw.__all__:
        path, value = f"fw.{name}", getattr(fw, name)
        surface |= class_facts(path, value) if inspect.isclass(value) else {path: function_facts(value)}
    surface |= member_facts("fw.connect()", typing.get_type_hints(fw.connect)["return"])
    surface["forkwright.grammar"] = [f"exports {name}" for name in grammar.__all__]
    for owner, names in GRAMMAR_METHODS.items():
        for name in names:
            method = getattr(getattr(grammar, owner), name)
            surface[f"forkwright.grammar.{owner}.{name}"] = function_facts(method)
    return surface


def class_facts(path, cls):
    facts = [f"attribute {name}" for name in attributes(cls)]
    facts += [
        f"subclass of {base.__name__}"
        for base in cls.__mro__[1:-1]
        if base.__name__ in fw.__all__ or base.__module__ in ("builtins", "collections.abc")
    ]
    inherits_builtin_constructor = issubclass(cls, Exception) and not inspect.isfunction(cls.__init__)
    if cls.__name__ not in NOT_CONSTRUCTED and not inherits_builtin_constructor:
        facts += parameter_facts(cls)
    return {path: facts, **member_facts(path, cls)}


def attributes(cls):
    """Fields, properties, and what the constructor assigns."""
    names = {name for name, _ in inspect.getmembers(cls, lambda member: isinstance(member, property))}
    names |= {*getattr(cls, "__struct_fields__", ())}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    elif inspect.isfunction(cls.__init__):
        names |= {*re.findall(r"\bself\.(\w+)(?::.*)? = ", inspect.getsource(cls.__init__))}
    return sorted(name for name in names if not name.startswith("_"))


def member_facts(path, cls):
    return {
        f"{path}.{name}": ["operator"] if OPERATOR.fullmatch(name) else function_facts(method)
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if OPERATOR.fullmatch(name) or not name.startswith("_")
    }


def function_facts(function):
    return ["coroutine" if inspect.iscoroutinefunction(function) else "function", *parameter_facts(function)]


def parameter_facts(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_POSITIONAL:
            yield "any positional arguments"
        elif each.kind is each.VAR_KEYWORD:
            yield from keyword_facts(each.annotation)
        else:
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{each.name} at position {position}"
            if each.kind is not each.POSITIONAL_ONLY:
                yield f"keyword {each.name}"
            yield REQUIRES + each.name if each.default is each.empty else f"{each.name}={each.default!r}"


def keyword_facts(annotation):
    if typing.get_origin(annotation) is not typing.Unpack:
        return ["any keywords"]
    return [f"keyword {name}" for name in typing.get_args(annotation)[0].__annotations__]


def commands():
    return {
        f"forkwright {name}": list(flag_facts(command.params))
        for name, command in typer.main.get_command(cli).commands.items()
    }


def flag_facts(parameters):
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    for each in parameters:
        if each in arguments:
            spellings = [f"argument {arguments.index(each)}"]
        else:
            spellings = [*each.opts, *each.secondary_opts]
        yield from spellings
        yield REQUIRES + spellings[0] if each.required else f"{spellings[0]}={each.default}"
        if each.multiple:
            yield f"{spellings[0]} may be repeated"
        if each.envvar:
            yield f"{spellings[0]} is read from ${each.envvar}"


def http():
    """Routes and metrics, of an application that has no model behind it."""
    stats = fw.Stats(**dict.fromkeys(fw.Stats.__struct_fields__, 1))
    backend = SimpleNamespace(stats=lambda: stats)
    app = create_app(Service(backend=backend, model="none", vocabulary=None, max_context=1))
    routes = [f"{method} {route.path}" for route in app.routes for method in route.methods]
    families = text_string_to_metric_families(asyncio.run(get(app, "/metrics")))
    metrics = [
        f"{family.type} {family.name}"
        for family in families
        if family.name.startswith("forkwright_") and not family.name.endswith("_created")
    ]
    return {"HTTP routes": sorted(routes), "metrics": sorted(metrics)}


async def get(app, path):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        return (await client.get(path)).raise_for_status().text


def wire():
    """Errors cross the wire by class name, the unexported ones too."""
    errors = inspect.getmembers(inspect.getmodule(fw.Error), inspect.isclass)
    names = [f"error {name}" for name, cls in errors if issubclass(cls, fw.Error)]
    return {"fw.connect's protocol": [f"version {leases.VERSION}", *names]}
