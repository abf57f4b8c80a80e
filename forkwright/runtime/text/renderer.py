"""Renders a transcript as text and token ids, including text outside roles and a turn that is still open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter, is_

from msgspec.structs import replace

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import CUT, Piece, Role, Text, Tokens, Transcript, Turn
from forkwright.runtime.text.markup import Markup
from forkwright.runtime.text.spans import Placement, SpanFinder
from forkwright.runtime.text.template import ChatTemplate

Part = str | Tokens
"""In a string, the text of a control token is that token, unless it is escaped."""


class Renderer:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template = template
        self._control_tokens = template.control_tokens
        self._spans = SpanFinder(vocabulary, template.control_tokens)
        reasoning = template.reasoning
        tags = (reasoning.opening, reasoning.closing) if reasoning and not reasoning.is_kept else ()
        self._textless_tags = {
            token: tag
            for tag, token in vocabulary.control_tokens.items()
            if any(one.startswith(tag) for one in tags)
        }
        self._latest: tuple[tuple[object, ...], str, list[Part]] = ((), "", [])

    def render(self, transcript: Transcript, ending: str = "") -> list[Part]:
        history, parts = self._history(transcript)
        if transcript.open_role:
            turn = transcript.turns[-1]
            parts = [*parts, self._turn_start(turn, history), *self._written(turn.pieces, turn.role)]
        return list(_joined([*parts, ending]))

    def close_reasoning(self, transcript: Transcript) -> Transcript:
        """End the reasoning that the template or the model began in the open turn, if it has not ended.

        What the model has generated so far is the reasoning. The text supplied since starts the answer.
        """
        reasoning, turn = self._template.reasoning, transcript.turns[-1]
        text = "".join(piece.text for piece in self._with_tags(turn.pieces))
        if not reasoning or turn.skips_reasoning or reasoning.closing in text:
            return transcript
        generated = turn.text[: len(turn.text) - turn.supplied]
        if not generated:
            return transcript.skip_reasoning()
        opening = reasoning.opening_in(generated) if isinstance(turn.pieces[0], Tokens) else ""
        ending = reasoning.ending_for(opening or self._history(transcript)[0])
        if not ending:
            return transcript
        ending = ending.lstrip("\n") if generated.endswith("\n") else ending
        return transcript.insert_after_generated(Text(ending, raw=True, heals=False))

    def _turn_start(self, turn: Turn, history: str) -> str:
        reasoning = self._template.reasoning
        if turn.skips_reasoning and reasoning and (ending := reasoning.ending_for(history)):
            return ending
        is_word = turn.pieces and isinstance(turn.pieces[0], Text) and not turn.pieces[0].text[0].isspace()
        is_spaced = turn.role == "assistant" and is_word and not history.endswith(" ")
        return self._template.reply_space if is_spaced else ""

    def _history(self, transcript: Transcript) -> tuple[str, list[Part]]:
        """All that precedes the open turn's text: as the template writes it, and as parts.

        The latest is cached, since each call in a turn and each option of a `select` need the same.
        """
        closed = transcript.turns[:-1] if transcript.open_role else transcript.turns
        settings = (transcript.template_arguments, transcript.enable_thinking, transcript.reasoning_effort)
        key = (transcript.open_role, transcript.tools, transcript.time, *settings, *closed)
        latest = self._latest
        if len(latest[0]) != len(key) or not all(map(is_, latest[0], key)):
            latest = self._latest = key, *self._render_history(transcript, closed)
        return latest[1:]

    def _render_history(self, transcript: Transcript, closed: Sequence[Turn]) -> tuple[str, list[Part]]:
        turns = [turn for turn in closed if turn.role]
        if self._textless_tags:
            turns = [replace(turn, pieces=self._with_tags(turn.pieces)) for turn in turns]
        render = partial(self._apply, transcript, turns)
        rendered, escape = self._least_escaped(render)
        placements = list(self._between_turns(transcript, closed, turns, rendered, escape))
        if any(isinstance(piece, Tokens) for turn in turns for piece in turn.pieces + turn.verbatim):
            if self._template.dialect.renders_calls:
                placements += self._spans.find_calls(rendered, turns)
            placements += self._spans.find(rendered, render, escape)
        parts: list[Part] = []
        position = 0
        for start, end, pieces in sorted(placements, key=attrgetter("start")):
            if start >= position or start == end:
                parts += [rendered[position:start], *self._written(pieces, None)]
                position = max(position, end)
        return rendered, [*parts, rendered[position:]]

    def _apply(self, transcript: Transcript, turns: Sequence[Turn], markup: Markup) -> str:
        render = partial(self._template.render, transcript, markup=markup)
        if not transcript.open_role:
            return render(turns)
        if transcript.open_role == "assistant" and turns:
            return render(turns, add_generation_prompt=True)
        return render([*turns, Turn.placeholder(transcript.open_role)]).partition(CUT)[0]

    def _least_escaped(self, render: Callable[[Markup], str]) -> tuple[str, Callable[[str], str]]:
        """The rendering closest to transformers' in which all control tokens are the template's own.

        With brackets escaped they are, but the template may then act differently. So less is escaped if that
        gives the same control tokens. The function that escaped the text is returned too.
        """
        tokens = self._control_tokens
        markup = Markup(tokens, tokens.escape_brackets)
        safe = render(markup)
        if markup.has_escaped:
            own = tokens.split(safe)[1::2]
            for escape in (str, tokens.escape_tokens):
                with suppress(InputError):
                    if tokens.split(rendered := render(Markup(tokens, escape)))[1::2] == own:
                        return rendered, escape
        return safe, tokens.escape_brackets

    def _between_turns(
        self,
        transcript: Transcript,
        closed: Sequence[Turn],
        turns: Sequence[Turn],
        rendered: str,
        escape: Callable[[str], str],
    ) -> Iterator[Placement]:
        """Place each text without a role after the turns that precede it. `turns` are those with a role."""
        render = partial(self._template.render, transcript, markup=Markup(self._control_tokens, escape))
        offset = done = count = 0
        for turn in closed:
            if turn.role:
                count += 1
                continue
            if count > done:
                offset, done = _end_of_turns(rendered, render, turns, count, done, offset), count
            yield Placement(offset, offset, turn.pieces)

    def _written(self, pieces: Sequence[Piece], role: Role | None) -> list[Part]:
        markup = Markup(self._control_tokens, self._control_tokens.escape_brackets)
        return [piece if isinstance(piece, Tokens) else markup.write([piece], role) for piece in pieces]

    def _with_tags(self, pieces: Sequence[Piece]) -> tuple[Piece, ...]:
        """Spell out generated reasoning tags that are control tokens, so that the template can cut there."""
        spelled: list[Piece] = []
        for piece in pieces:
            while isinstance(piece, Tokens) and not self._textless_tags.keys().isdisjoint(piece.ids):
                index = next(index for index, token in enumerate(piece.ids) if token in self._textless_tags)
                if not (halves := self._spans.split(piece, index)):
                    break
                before, rest = halves
                spelled += [before, Text(self._textless_tags[rest.ids[0]], raw=True)]
                piece = Tokens(rest.text, rest.ids[1:])
            spelled.append(piece)
        return tuple(piece for piece in spelled if not isinstance(piece, Tokens) or piece.ids)


def _end_of_turns(
    rendered: str,
    render: Callable[[Sequence[Turn]], str],
    turns: Sequence[Turn],
    count: int,
    done: int,
    offset: int,
) -> int:
    """Where the first `count` turns end in `rendered`, given that the first `done` end at `offset`.

    Rendering all of them each time would be quadratic. So the new turns are first rendered after a few
    others: the first, which templates treat specially, and the latest, so that roles alternate as they did.
    """
    if done > 4:
        context = [*turns[: 2 + done % 2], *turns[done - 2 : done]]
        with suppress(InputError):
            before, after = render(context), render([*context, *turns[done:count]])
            if after.startswith(before) and rendered.startswith(after[len(before) :], offset):
                return offset + len(after) - len(before)
    if not rendered.startswith(prefix := render(turns[:count])):
        raise InputError("This model's chat template has no place for text between two turns")
    return len(prefix)


def _joined(parts: Sequence[Part]) -> Iterator[Part]:
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        group = list(run)
        yield from ["".join(map(str, group))] if is_text else group
