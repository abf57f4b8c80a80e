"""Keeps the input of a custom tool to its Lark grammar.

Inside a call the input is escaped, which the grammar knows nothing of. So the model first writes it freely.
If that draft does not match, the model writes it again as a whole turn, under the grammar's masks.
"""

import json
from itertools import count

from msgspec.structs import replace

from forkwright.protocol import operations as ops
from forkwright.protocol.errors import GrammarError
from forkwright.protocol.events import Checked, Details, Usage
from forkwright.protocol.sampling import Sampling
from forkwright.server.core.blocks import Block, partial_arguments
from forkwright.server.core.session import AsyncSession
from forkwright.server.openai.responses.tools import INPUT

BEFORE_REPLY = 1
"""A fork of the prompt, from before the model's turn."""

_REWRITE_PROMPT = """\
Write the input for the tool {name} as plain text, and nothing else. It must follow the tool's grammar, \
which this draft does not:
{draft}"""


class LarkInputs:
    """Its methods need a session in which no other request is open."""

    def __init__(self, session: AsyncSession, grammars: dict[str, ops.Ebnf], sampling: Sampling) -> None:
        self.usage = Usage()
        """That of the rewrites."""
        self.has_rewritten = False
        self._session = session
        self._grammars = grammars
        self._sampling = sampling
        self._calls: set[tuple[str, str]] = set()
        self._numbers = count(BEFORE_REPLY + 1)

    def __contains__(self, block: Block) -> bool:
        return block.call is not None and block.call.name in self._grammars

    async def compile(self) -> None:
        """Refuses a bad grammar before the model has written anything."""
        for name in self._grammars:
            try:
                await self._matches(name, "")
            except GrammarError as error:
                raise GrammarError(f"the tool {name!r}: {error}") from None
        if self._grammars:
            self._session.send(ops.Fork(0, (BEFORE_REPLY,)))

    async def enforce(self, block: Block, spent_tokens: int) -> bool:
        """Rewrite the call's input if need be, and return whether it differs from the calls before it.

        The block is marked as cut if the tokens run out.
        """
        assert block.call
        name, text = block.call.name, partial_arguments(block.text).get(INPUT, "")
        if not (block.is_cut or await self._matches(name, text)):
            details = await self._rewrite(name, text, spent_tokens + self.usage.generated_tokens)
            text, block.is_cut = details.text, details.finish_reason == "length"
            block.pieces = [json.dumps({INPUT: text}, ensure_ascii=False)]
            self.usage += Usage(generated_tokens=details.usage.generated_tokens)
            self.has_rewritten = True
        is_new = (name, text) not in self._calls
        self._calls.add((name, text))
        return is_new or block.is_cut

    async def _matches(self, name: str, text: str) -> bool:
        check = ops.Check(0, next(self._numbers), self._grammars[name], text)
        return (await self._session.ask(check, Checked)).is_valid

    async def _rewrite(self, name: str, draft: str, spent_tokens: int) -> Details:
        state, sampling = next(self._numbers), self._sampling
        if sampling.max_tokens is not None:
            sampling = replace(
                sampling, max_tokens=max(sampling.max_tokens - spent_tokens, 0), min_tokens=None
            )
        prompt = ops.AddMessage(state, "user", _REWRITE_PROMPT.format(name=name, draft=draft))
        self._session.send(ops.Fork(BEFORE_REPLY, (state,)), prompt)
        return await self._session.ask(
            ops.Generate(state, state, sampling, self._grammars[name], "cut"), Details
        )
