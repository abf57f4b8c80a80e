"""A state's conversation as turns of text and token ids. It is immutable, so forks share it.

Saved states hold these structs as JSON: a field may be added with a default, but not renamed or removed.
"""

from datetime import datetime
from itertools import groupby
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from forkwright.protocol.errors import InputError
from forkwright.protocol.images import MAX_IMAGES, Image
from forkwright.protocol.tools import MAX_TOOLS, ReplyOptions, ToolCall, ToolSpec

Role = Literal["system", "user", "assistant", "tool"]

CUT = "\ud804"
"""A placeholder for a turn's content, to find where a template puts it. Valid text has no lone surrogate."""


class Text(Struct, frozen=True, omit_defaults=True, tag="text"):
    """Text that is tokenized together with the text around it."""

    text: str
    raw: bool = False
    heals: bool = True
    """Whether token healing may extend its last token. False for a selected or generated value."""


class Tokens(Struct, frozen=True, omit_defaults=True, tag="tokens"):
    """Token ids that are used as they are, never tokenized again."""

    text: str
    ids: tuple[int, ...]
    replaces: int | None = None
    """The preceding token, if token healing merged it into the first of `ids`."""


Piece = Text | Tokens | Image


class Turn(Struct, frozen=True, omit_defaults=True):
    role: Role | None
    """None for text outside any role, which the chat template never sees."""
    pieces: tuple[Piece, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None
    verbatim: tuple[Piece, ...] = ()
    """The whole turn as the model generated it, if it has reasoning or tool calls besides its content."""
    supplied: int = 0
    """How many characters the program has appended since the last generated or selected text."""
    skips_reasoning: bool = False
    """Whether reasoning that the template opens is ended before the turn's text."""
    name: str | None = None
    """The speaker's name, which only some templates show."""

    @classmethod
    def placeholder(cls, role: Role | None) -> Self:
        return cls(role, (Text(CUT, raw=True),))

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def images(self) -> list[Image]:
        return [piece for piece in self.pieces if isinstance(piece, Image)]

    @property
    def size(self) -> int:
        calls = sum(len(call.name) + len(call.arguments) for call in self.tool_calls)
        return len(self.text) + len(self.reasoning or "") + len(self.name or "") + calls

    def message(self) -> dict[str, Any]:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {
            "name": self.name,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "reasoning": self.reasoning,
        }
        return {"role": self.role, "content": self._content()} | {
            key: item for key, item in extras.items() if item
        }

    def _content(self) -> str | list[dict[str, Any]]:
        if not self.images:
            return self.text
        parts: list[dict[str, Any]] = []
        for is_image, run in groupby(self.pieces, lambda piece: isinstance(piece, Image)):
            if is_image:
                parts += [
                    {"type": "image_url", "image_url": {"url": one.url()}}
                    for one in run
                    if isinstance(one, Image)
                ]
            else:
                parts.append({"type": "text", "text": "".join(piece.text for piece in run)})
        return parts


class Transcript(Struct, frozen=True, omit_defaults=True):
    turns: tuple[Turn, ...] = ()
    is_open: bool = False
    characters: int = 0
    tools: tuple[ToolSpec, ...] = ()
    enable_thinking: bool | None = None
    """The template's `enable_thinking` option. It persists across turns, as it may change the system turn."""
    reasoning_effort: str | None = None
    template_arguments: dict[str, Any] = {}
    time: datetime | None = None
    """What the template takes for the present, if not the clock's time. Many write the date."""
    image_count: int = 0

    @property
    def open_role(self) -> Role | None:
        return self.turns[-1].role if self.is_open else None

    @property
    def awaits_reply(self) -> bool:
        return bool(self.turns) and not self.is_open and self.turns[-1].role != "assistant"

    @property
    def is_at_reply_start(self) -> bool:
        return self.open_role == "assistant" and not self.turns[-1].pieces

    @property
    def heals(self) -> bool:
        last = self.turns[-1].pieces[-1] if self.is_open and self.turns[-1].pieces else None
        return isinstance(last, Text) and last.heals

    @property
    def last_user_text(self) -> str | None:
        """In a context without roles, all of its text."""
        if not any(turn.role for turn in self.turns):
            return "".join(turn.text for turn in self.turns)
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), None)

    def with_note(self, text: str) -> Self:
        """Add text at the end of the user turn that is being answered, or else at the very start."""
        at, turns = len(self.turns) - 2, list(self.turns)
        if at >= 0 and turns[at].role == "user":
            turns[at] = replace(turns[at], pieces=_joined(turns[at].pieces, Text(f"\n\n{text}")))
        elif turns:
            turns[0] = replace(turns[0], pieces=(Text(f"{text}\n\n"), *turns[0].pieces))
        return replace(self, turns=tuple(turns), characters=self.characters + len(text) + 2)

    def begin(self, role: Role | None) -> Self:
        return replace(self, turns=(*self.turns, Turn(role)), is_open=True)

    def add(self, turn: Turn) -> Self:
        return self._grown((*self.turns, turn), turn.size, len(turn.images), is_open=False)

    def declare(self, tools: tuple[ToolSpec, ...]) -> Self:
        if len(tools) > MAX_TOOLS:
            raise InputError(f"A model may be offered {MAX_TOOLS} tools, not {len(tools)}")
        names = [tool.name for tool in tools]
        if faulty := [name for name in names if not name or names.count(name) > 1]:
            raise InputError(f"Each tool needs a name of its own, but one is named {faulty[0]!r:.60}")
        return replace(self, tools=tools, characters=self.characters + _size(tools) - _size(self.tools))

    def configure(
        self,
        arguments: dict[str, Any],
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> Self:
        return replace(
            self,
            enable_thinking=enable_thinking,
            reasoning_effort=reasoning_effort,
            template_arguments=arguments,
        )

    def for_reply(self, options: ReplyOptions) -> Self:
        """The transcript with an empty assistant turn open, ready for a reply."""
        enable_thinking = (
            self.enable_thinking if options.reasoning_tokens is None else options.reasoning_tokens > 0
        )
        return replace(
            self if self.is_at_reply_start else self.begin("assistant"), enable_thinking=enable_thinking
        )

    def without_open_turn(self) -> Self:
        *earlier, last = self.turns
        return self._grown(tuple(earlier), -last.size, -len(last.images), is_open=False)

    def recounted(self) -> Self:
        """With sizes that follow from its turns and tools, whatever a file or a client has claimed."""
        bare = replace(self, characters=0, image_count=0, tools=()).declare(self.tools)
        characters, images = (
            sum(turn.size for turn in self.turns),
            sum(len(turn.images) for turn in self.turns),
        )
        return bare._grown(self.turns, characters, images, self.is_open)

    def cut_open_turn(self) -> Self:
        """The transcript with the open turn closed and its content replaced by `CUT`."""
        return self.without_open_turn().add(Turn.placeholder(self.open_role))

    def skip_reasoning(self) -> Self:
        return replace(self, turns=(*self.turns[:-1], replace(self.turns[-1], skips_reasoning=True)))

    def insert_after_generated(self, piece: Text) -> Self:
        """Put a piece in the open turn, before the text that the program has supplied last."""
        turn = self.turns[-1]
        earlier, later, size = list(turn.pieces), list[Piece](), turn.supplied
        while size > 0:
            last = earlier.pop()
            assert isinstance(last, Text)
            later.insert(0, replace(last, text=last.text[-size:]))
            if len(last.text) > size:
                earlier.append(replace(last, text=last.text[:-size]))
            size -= len(last.text)
        turn = replace(turn, pieces=(*earlier, piece, *later))
        return replace(self, turns=(*self.turns[:-1], turn), characters=self.characters + len(piece.text))

    def end(self) -> Self:
        return replace(self, is_open=False) if self.open_role else self

    def append(self, piece: Piece) -> Self:
        if is_empty(piece):
            return self
        check_text(piece.text)
        *earlier, turn = (self if self.is_open else self.begin(None)).turns
        supplied = turn.supplied + len(piece.text) if isinstance(piece, Text) and piece.heals else 0
        turn = replace(turn, pieces=_joined(turn.pieces, piece), supplied=supplied)
        return self._grown((*earlier, turn), len(piece.text), isinstance(piece, Image), is_open=True)

    def messages(self) -> list[dict[str, Any]]:
        return [turn.message() for turn in self.turns if turn.role]

    def _grown(self, turns: tuple[Turn, ...], characters: int, images: int, is_open: bool) -> Self:
        if (count := self.image_count + images) > MAX_IMAGES:
            raise InputError(f"A context may have {MAX_IMAGES} images, not {count}")
        return replace(
            self, turns=turns, is_open=is_open, characters=self.characters + characters, image_count=count
        )


class ModelIdentity(Struct, frozen=True):
    name: str
    """For messages. A model that has been renamed or moved is still the same."""
    digest: str
    """Of its weight files and its vocabulary."""


def is_empty(piece: Piece) -> bool:
    return not (piece.ids if isinstance(piece, Tokens) else piece.text or isinstance(piece, Image))


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text has a lone surrogate, {text[error.start]!r}, which is not Unicode"
        ) from None


def _size(tools: tuple[ToolSpec, ...]) -> int:
    return sum(len(repr(tool)) for tool in tools)


def _joined(pieces: tuple[Piece, ...], piece: Piece) -> tuple[Piece, ...]:
    last = pieces[-1] if pieces else None
    if isinstance(last, Text) and isinstance(piece, Text) and last.raw == piece.raw:
        return (*pieces[:-1], replace(piece, text=last.text + piece.text))
    return (*pieces, piece)
