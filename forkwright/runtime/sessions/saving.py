"""Saves transcripts, and checks those that are restored, which may come from any file or client."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.digests import weight_digests
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.events import Saved
from forkwright.protocol.operations import Restore
from forkwright.protocol.transcript import ModelIdentity, Text, Tokens, Transcript, Turn
from forkwright.runtime.text.arguments import check_size


class TranscriptSaver:
    """Call it off the engine thread: its first use may read all of the weights."""

    def __init__(self, model: str, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary

    def save(self, transcript: Transcript) -> Saved:
        return Saved(replace(transcript, time=transcript.time or datetime.now()), self._identity)

    def restore(self, operation: Restore) -> Transcript:
        if operation.model and operation.model.digest != self._identity.digest:
            raise ModelError(
                f"The state was saved with the model {operation.model.name!r:.200}, whose weights or "
                f"tokenizer differ from those of {self._model!r}. To go on with this model, add the file's "
                "messages with fw.messages"
            )
        given = operation.transcript
        if (given.is_open and not given.turns) or not all(map(_is_sound, given.turns)):
            raise InputError("The saved state is damaged: its turns are inconsistent")
        check_size(given.template_arguments)
        for turn in given.turns:
            for piece in (*turn.pieces, *turn.verbatim):
                check_token_ids(piece.ids if isinstance(piece, Tokens) else (), self._vocabulary)
        return given.recounted()

    @cached_property
    def _identity(self) -> ModelIdentity:
        contents = msgspec.msgpack.encode([weight_digests(self._model), self._vocabulary.display_bytes])
        return ModelIdentity(self._model, hashlib.sha256(contents).hexdigest())


def check_token_ids(ids: Sequence[int], vocabulary: Vocabulary) -> None:
    if unknown := [token for token in ids if not 0 <= token < vocabulary.size]:
        raise InputError(
            f"The prompt has token {unknown[0]}, but the vocabulary ends at {vocabulary.size - 1}"
        )


def _is_sound(turn: Turn) -> bool:
    starts_with_ids = not turn.verbatim or isinstance(turn.verbatim[0], Tokens)
    last_texts = takewhile(lambda piece: isinstance(piece, Text), reversed(turn.pieces))
    is_counted = 0 <= turn.supplied <= sum(len(piece.text) for piece in last_texts)
    return bool(turn.role or turn.pieces) and starts_with_ids and is_counted
