"""Groups of flags that are declared once for several commands, `Runtime`'s options among them."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from forkwright.runtime.options import RuntimeOptions

# An option becomes a flag by having its help here. Its type and its default are those of `RuntimeOptions`.
_HELP = {
    "device": "A torch device. By default, the best one present.",
    "kv_cache_tokens": "The size of the KV pool. By default it follows from the memory available.",
    "kv_cache_dtype": "int8, or on a GPU fp8, halves the pool's memory.",
    "host_cache_tokens": "The size of a second pool, in host memory, for pages evicted from the first.",
    "dtype": "bfloat16, float16 or float32, for a GPU. By default it follows from the checkpoint.",
    "max_context": "A limit on context below the model's own.",
    "step_tokens": "The most tokens in one step. Fewer make streams smoother beside long prompts.",
    "prefix_cache": "Share pages between requests.",
    "fast_forward": "Skip sampling for text that a grammar dictates.",
    "draft": "Where guesses of the next tokens come from: ngram, a smaller model, or none.",
    "grammar_engine": "auto, llguidance, xgrammar or outlines.",
    "quantize": "int8 or int4, to quantize the weights as they load.",
    "kernels": "cpu, triton, or reference for the plain torch kernels.",
    "threads": "Threads for the CPU kernels. By default, one for each core.",
    "tensor_parallel": "How many processes, each with its own GPU if any, divide every layer.",
    "pipeline_parallel": "How many stages the layers are dealt into, each of --tensor-parallel processes.",
}

Command = Callable[..., Any]


def with_flags(name: str, group: Command, **defaults: Any) -> Callable[[Command], Command]:
    """Put the parameters of `group` in place of the command's parameter `name`, which gets its result."""
    flags = [
        flag.replace(kind=flag.KEYWORD_ONLY, default=defaults.get(flag.name, flag.default))
        for flag in inspect.signature(group).parameters.values()
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**arguments: Any) -> Any:
            gathered = group(**{flag.name: arguments.pop(flag.name) for flag in flags})
            return command(**arguments, **{name: gathered})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
        return _declare(gather, [*own, *flags])

    return decorate


def _declare(function: Command, parameters: list[inspect.Parameter]) -> Command:
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def _runtime(**options: Any) -> dict[str, Any]:
    # Before the command takes a port or writes a file, which only rank 0 may do.
    RuntimeOptions(**options).divert_followers()
    return options


def _runtime_flags() -> list[inspect.Parameter]:
    declared = {field.name: field for field in fields(RuntimeOptions)}
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=declared[name].default,
            annotation=Annotated[declared[name].type, typer.Option(help=text, rich_help_panel="Runtime")],
        )
        for name, text in _HELP.items()
    ]


with_runtime_flags = with_flags("runtime", _declare(_runtime, _runtime_flags()))
