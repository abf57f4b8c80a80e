"""`<function=name><parameter=key>`, as Qwen3-Coder, Qwen3.5, Nemotron 3 and Seed-OSS write it."""

from forkwright.grammar.calls import CallSyntax
from forkwright.grammar.calls.syntax import PYTHON, Keywords, Wrapper
from forkwright.runtime.text.formats.base import ReplyFormat


def _format(tag: str, value: Wrapper) -> ReplyFormat:
    return ReplyFormat(
        signature=f"<{tag}>\n<function=probe>\n<parameter=x{value.opening}probe_argument",
        opening=f"<{tag}>",
        calls=CallSyntax(
            before_name=("\n<function=",),
            after_name=(">\n",),
            keywords=Keywords("<parameter=", value, (value,)),
            notation=PYTHON,
            endings=("</function>\n",),
        ),
        closing=f"</{tag}>",
        # Qwen3-Coder often leaves out the outer tag after a sentence.
        trigger=rf"<{tag}>|<function=[^\s>]{{1,256}}>\n",
    )


FORMATS = (
    _format("tool_call", Wrapper(">\n", "\n</parameter>\n")),
    _format("seed:tool_call", Wrapper(">", "</parameter>\n")),
)
