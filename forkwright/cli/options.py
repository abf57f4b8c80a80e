"""`Runtime`'s options as flags, declared once for every command that loads a model."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from forkwright.runtime.options import Options

# An option becomes a flag by having its help here. Its type and its default are those of `Options`.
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


def with_runtime_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Put the flags in place of the command's `runtime` parameter, which gets them as keyword arguments."""

    @wraps(command)
    def gather(**arguments: Any) -> None:
        runtime = {name: arguments.pop(name) for name in _HELP}
        # Before the command takes a port or writes a file, which only rank 0 may do.
        Options(**runtime).divert_followers()
        command(**arguments, runtime=runtime)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "runtime"]
    parameters = [*own, *_flags()]
    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    return gather


def _flags() -> list[inspect.Parameter]:
    declared = {field.name: field for field in fields(Options)}
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=declared[name].default,
            annotation=Annotated[declared[name].type, typer.Option(help=text, rich_help_panel="Runtime")],
        )
        for name, text in _HELP.items()
    ]
