"""Detects how a chat template delimits reasoning."""

import re
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, replace

from forkwright.protocol.errors import InputError

_TAG = re.compile(r"([<\[])/?([\w:]*(?:think|thought)\w*[>\]])", re.IGNORECASE)
_USUAL_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    separator: str = ""
    """What the template writes between reasoning and answer, if it writes reasoning at all."""
    is_kept: bool = True
    """Whether an earlier turn is rendered as the model generated it, with its reasoning."""
    answer_opening: str = ""
    answer_closing: str = ""
    """The markers around an answer that follows reasoning, if the model writes any."""
    always_opens_answer: bool = False
    """Whether every answer has them. The generation prompt then ends before `answer_opening`."""
    preamble_opening: str = ""
    """What opens text for the user that leads to a call. It ends like reasoning."""

    @classmethod
    def probe(cls, source: str, render: Callable[..., str]) -> "ReasoningFormat | None":
        """None if the template has no reasoning tag. The last counts, as the generation prompt is last."""
        if not (tags := _TAG.findall(source)):
            return None
        found = cls("".join(tags[-1]), "/".join(tags[-1]))
        if "<response></response>" in source:
            found = replace(found, answer_opening="<response>", answer_closing="</response>")
        question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Answer"}
        with suppress(InputError):
            whole = answer | {"content": f"{found.opening}Probe{found.closing}Answer"}
            is_opened = found.ending_for(render([question], add_generation_prompt=True))
            found = replace(found, is_kept="Probe" in render([question, whole, question]) and not is_opened)
            rendered = render([question, answer | {"reasoning_content": "Probe"}])
            if between := re.search(rf"Probe(\s*{re.escape(found.closing)}\s*)Answer", rendered):
                found = replace(found, separator=between[1])
        return found

    @classmethod
    def of_tokens(cls, tokens: Container[str]) -> "ReasoningFormat | None":
        """The format of a model whose template is silent, if its vocabulary has the usual tags."""
        return next((cls(*tags) for tags in _USUAL_TAGS if all(tag in tokens for tag in tags)), None)

    def ending_for(self, prompt: str) -> str:
        """The text that ends the reasoning which a generation prompt opens. Empty if it opens none."""
        if self.always_opens_answer:
            return self.answer_opening
        if not prompt.rstrip().endswith(self.opening.rstrip()):
            return ""
        return self.separator or (f"\n{self.closing}\n\n" if prompt.endswith("\n") else self.closing)

    def opening_in(self, text: str) -> str:
        """The opening tag with the white space around it, if `text` starts with that."""
        found = re.match(rf"\s*{re.escape(self.opening)}\s*", text)
        return found[0] if found else ""

    def answer_in(self, text: str) -> str:
        _, closing, answer = text.partition(self.closing)
        return answer.lstrip("\n") if closing else text
