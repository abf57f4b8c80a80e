"""The first token, when the prompt's last one has been taken off for the model to extend."""

from typing import NamedTuple

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.masks import mask_of, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class Healing(NamedTuple):
    """The first token must be in `mask`. The bytes that it owes the prompt are no part of the value."""

    token: int
    owed: bytes
    mask: Mask


def heal(healed: int, matcher: Matcher, vocabulary: Vocabulary) -> Healing:
    owed = vocabulary.token_bytes[healed]
    allowed = [healed]
    for byte, token in enumerate(vocabulary.byte_tokens):
        start = owed + bytes([byte])
        if owed and token >= 0 and matcher.accepts([token]):
            for longer in tokens_of(vocabulary.starting_with(start)).tolist():
                rest = vocabulary.spell_bytewise(vocabulary.text_bytes[longer][len(owed) :])
                allowed += [longer] if rest and matcher.accepts(rest) else []
    return Healing(healed, owed, mask_of(allowed, vocabulary.size))
