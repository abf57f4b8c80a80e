"""Turns a transcript into token ids."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Protocol

from tokenizers import Tokenizer

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.tokenizer_data import TokenizerData
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import CUT, Text, Tokens, Transcript
from forkwright.runtime.images.layout import PlacedImage
from forkwright.runtime.images.reader import ImageReader
from forkwright.runtime.text.images import ImageSpeller
from forkwright.runtime.text.renderer import Part, Renderer
from forkwright.runtime.text.template import ChatTemplate

LONG_TEXT = 32_768
"""Text with more characters than this is tokenized off the engine thread, and is not cached."""

_CHARACTERS_PER_TOKEN = 8
"""More than ordinary text has, so that a prompt that fits is rarely tokenized twice."""


class TokenLimit(Protocol):
    @property
    def tokens(self) -> int: ...

    def error(self, what: str) -> Exception: ...


class Prompt(NamedTuple):
    ids: list[int]
    images: tuple[PlacedImage, ...]


class Encoder:
    def __init__(
        self, tokenizer: TokenizerData, vocabulary: Vocabulary, images: ImageReader | None = None
    ) -> None:
        self._vocabulary = vocabulary
        self._images = images
        template = self._template = ChatTemplate(tokenizer, vocabulary)
        self._control_tokens = template.control_tokens
        self.reply_format = template.dialect.format
        self.reasoning_format = template.reasoning
        self.renderer = Renderer(template, vocabulary)
        self._tokenizer = tokenizer.backend
        self._bos = _bos_tokens(self._tokenizer)
        # Programs encode the same turns again at each call, and share system prompts.
        self._tokenize_cached = lru_cache(512)(self._tokenize)
        self._space = self._turn_space()

    def text(self, transcript: Transcript) -> str:
        speller, parts = self._speller(transcript), self.renderer.render(transcript)
        return self._control_tokens.unescape(_text_of(speller.with_placeholders(parts) if speller else parts))

    def encode(self, transcript: Transcript, ending: str = "", limit: TokenLimit | None = None) -> list[int]:
        return self.prompt(transcript, ending, limit).ids

    def prompt(self, transcript: Transcript, ending: str = "", limit: TokenLimit | None = None) -> Prompt:
        """The transcript's ids and images. `ending` is template text to go after it, such as `turn_ending`'s.

        A prompt far past `limit` is refused without being tokenized whole. One just past it is not.
        """
        speller, parts = self._speller(transcript), self.renderer.render(transcript, ending)
        parts = speller.spelled_out(parts) if speller else parts
        if limit:
            self._refuse_if_far_past(limit, parts)
        ids = self._encode_parts(parts, speller)
        if max(ids, default=0) >= self._vocabulary.size:
            raise InputError(
                f"The prompt has token {max(ids)}, which the tokenizer knows but the model does not"
            )
        bos = self._bos if self._lacks_bos(transcript, ids) else []
        return Prompt(bos + ids, speller.placed(len(bos)) if speller else ())

    def turn_start_space(self, transcript: Transcript) -> int | None:
        """The space token, if an empty assistant turn is open and this model's turns start with one."""
        return (
            self._space if transcript.open_role == "assistant" and not transcript.turns[-1].pieces else None
        )

    def turn_ending(self, transcript: Transcript) -> str:
        """The template's text that ends the open turn, up to and including its first control token."""
        after = _text_of(self.renderer.render(transcript.cut_open_turn())).partition(CUT)[2]
        return "".join(self._control_tokens.split(after)[:2])

    def _speller(self, transcript: Transcript) -> ImageSpeller | None:
        if not (transcript.image_count and self._images):
            return None
        return ImageSpeller(transcript, self._images, self._vocabulary, self._template)

    def _encode_parts(self, parts: Sequence[Part], speller: ImageSpeller | None) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if isinstance(part, str):
                own = self._encode_text(part, continues=bool(ids))
                if speller:
                    speller.note(own, len(ids))
                ids += own
            elif part.replaces is None:
                ids += part.ids
            elif ids[-1:] == [part.replaces]:
                ids[-1:] = part.ids
            elif part.replaces == self._space:
                ids += part.ids
            else:
                ids += self._vocabulary.encode(part.text)
        return ids

    def _refuse_if_far_past(self, limit: TokenLimit, parts: Sequence[Part]) -> None:
        """Count tokens chunk by chunk, since the tokenizer takes about 100 bytes for each character.

        A chunk has hundreds of tokens and a cut adds a few, so a count of twice the limit is certain.
        """
        texts = [part for part in parts if isinstance(part, str)]
        if sum(map(len, texts)) <= max(_CHARACTERS_PER_TOKEN * limit.tokens, LONG_TEXT):
            return
        text, count = self._control_tokens.unescape("".join(texts)), 0
        for start in range(0, len(text), LONG_TEXT):
            chunk = text[start : start + LONG_TEXT]
            count += len(self._tokenizer.encode_batch_fast([chunk], add_special_tokens=False)[0])
            if count > 2 * limit.tokens:
                raise limit.error(f"its first {start + len(chunk)} characters have {count} tokens")

    def _turn_space(self) -> int | None:
        """The space token that starts this model's turns, if any.

        SentencePiece, or a template written for it, adds a space after a control token, and decoding drops
        it.
        """
        asked = Transcript().begin("user").append(Text("Hello")).end().begin("assistant")
        with suppress(InputError):
            prompt, whole = self.encode(asked), self.encode(asked.append(Text("Hello")).end())
            if whole[: len(prompt)] == prompt and self._vocabulary.join(whole[len(prompt) :]).startswith(
                b" H"
            ):
                return next(self._vocabulary.prefixes(b" "), None)
        return None

    def _lacks_bos(self, transcript: Transcript, ids: list[int]) -> bool:
        """Whether to prepend the BOS.

        A chat template writes its own, and a prompt of ids is used as given.
        """
        if not ids or transcript.turns[0].role or isinstance(transcript.turns[0].pieces[0], Tokens):
            return False
        return ids[: len(self._bos)] != self._bos

    def _encode_text(self, text: str, continues: bool) -> list[int]:
        ids: list[int] = []
        parts = ["", *self._control_tokens.split(text), ""]
        for index in range(1, len(parts), 2):
            before, escaped, after = parts[index - 1 : index + 2]
            plain = self._control_tokens.unescape(escaped)
            if continues and not before:
                ids += self._encode_plain(plain)
            elif plain != escaped and self._control_tokens.occur_in(plain):
                ids += self._encode_escaped(before, plain)
            elif plain:
                ids += (self._tokenize if len(plain) > LONG_TEXT else self._tokenize_cached)(
                    before, plain, after
                )
            if after:
                ids.append(self._vocabulary.added_tokens[after])
        return ids

    def _encode_escaped(self, before: str, text: str) -> list[int]:
        """Encode user text that contains a control token's text, without producing that token.

        The full tokenizer would parse it, so it sees only the leading whitespace, to learn if it adds a space
        there.
        """
        start = text[: len(text) - len(text.lstrip())]
        shown = self._vocabulary.join(self._tokenize_cached(before, f"{start}a", "")).decode(errors="replace")
        return self._encode_plain(shown.removesuffix("a") + text[len(start) :])

    def _encode_plain(self, text: str) -> list[int]:
        parts = self._control_tokens.break_unmarked(text)
        return [token for part in parts for token in self._vocabulary.encode(part)]

    def _tokenize(self, before: str, text: str, after: str) -> list[int]:
        """Tokenize text between its control tokens, since some tokenizers add or strip a space there."""
        whole = before + text + after
        if len(text) > LONG_TEXT:  # Only the batch call releases the GIL.
            ids = self._tokenizer.encode_batch_fast([whole], add_special_tokens=False)[0].ids
        else:
            ids = self._tokenizer.encode(whole, add_special_tokens=False).ids
        return list(ids[bool(before) : len(ids) - bool(after)])


def _text_of(parts: Sequence[Part]) -> str:
    return "".join(part if isinstance(part, str) else part.text for part in parts)


def _bos_tokens(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before plain text: a BOS, or nothing."""
    ids = tokenizer.encode("a").ids
    return list(ids[: ids.index(tokenizer.encode("a", add_special_tokens=False).ids[0])])
