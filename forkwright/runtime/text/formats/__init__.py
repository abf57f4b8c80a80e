"""How each family of models writes tool calls and reasoning. `base` has the interface."""

from forkwright.runtime.text.formats import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    minicpm,
    minimax,
    mistral,
    pythonic,
    qwen_xml,
)
from forkwright.runtime.text.formats.base import ReplyFormat
from forkwright.runtime.text.formats.built_in import BUILT_IN

_FAMILIES = (
    qwen_xml,
    glm,
    minicpm,
    minimax,
    deepseek,
    kimi,
    gemma,
    harmony,
    hermes,
    granite,
    mistral,
    llama,
    pythonic,
)

NATIVE_FORMATS = tuple(each for family in _FAMILIES for each in family.FORMATS)
"""In the order in which they are tried."""

__all__ = ["BUILT_IN", "NATIVE_FORMATS", "ReplyFormat"]
