"""Detects how a chat template delimits reasoning."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from forkwright.protocol.errors import InputError

_TAG = re.compile(r"([<\[])/?([\w:]*(?:think|thought)\w*[>\]])", re.IGNORECASE)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    separator: str = ""
    """What the template writes between reasoning and answer, if it writes reasoning at all."""
    is_kept: bool = True
    """Whether an earlier turn is rendered as the model generated it, with its reasoning."""

    @classmethod
    def probe(cls, source: str, render: Callable[..., str]) -> "ReasoningFormat | None":
        """None if the template has no reasoning tag. The last counts, as the generation prompt is last."""
        if not (tags := _TAG.findall(source)):
            return None
        found = cls("".join(tags[-1]), "/".join(tags[-1]))
        question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Answer"}
        with suppress(InputError):
            whole = answer | {"content": f"{found.opening}Probe{found.closing}Answer"}
            is_opened = found.ending_for(render([question], add_generation_prompt=True))
            found = replace(found, is_kept="Probe" in render([question, whole, question]) and not is_opened)
            rendered = render([question, answer | {"reasoning_content": "Probe"}])
            if between := re.search(rf"Probe(\s*{re.escape(found.closing)}\s*)Answer", rendered):
                found = replace(found, separator=between[1])
        return found

    def ending_for(self, prompt: str) -> str:
        """The text that ends the reasoning which a generation prompt opens. Empty if it opens none."""
        if not prompt.rstrip().endswith(self.opening):
            return ""
        return self.separator or (f"\n{self.closing}\n\n" if prompt.endswith("\n") else self.closing)

    def opening_in(self, text: str) -> str:
        """The opening tag with the white space around it, if `text` starts with that."""
        found = re.match(rf"\s*{re.escape(self.opening)}\s*", text)
        return found[0] if found else ""

    def answer_in(self, text: str) -> str:
        _, closing, answer = text.partition(self.closing)
        return answer.lstrip("\n") if closing else text
