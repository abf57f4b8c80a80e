"""Token healing under a grammar: the mask for a first token that replaces the prompt's last token."""

from typing import NamedTuple

from forkwright.grammar.engines.base import Matcher
from forkwright.grammar.masks import mask_of, tokens_of
from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.step import Mask


class Healing(NamedTuple):
    """The prompt's last `token`, its bytes, and the `mask` of tokens that may replace it.

    Each token in the mask starts with `healed_bytes`, which are not part of the value.
    """

    token: int
    healed_bytes: bytes
    mask: Mask


def heal(healed: int, matcher: Matcher, vocabulary: Vocabulary) -> Healing:
    """Allow `healed` itself, and each token that extends it with bytes that the matcher accepts."""
    healed_bytes = vocabulary.token_bytes[healed]
    allowed = [healed]
    for byte, token in enumerate(vocabulary.byte_tokens):
        start = healed_bytes + bytes([byte])
        if healed_bytes and token >= 0 and matcher.accepts([token]):
            for longer in tokens_of(vocabulary.starting_with(start)).tolist():
                rest = vocabulary.tokenize_bytewise(vocabulary.text_bytes[longer][len(healed_bytes) :])
                allowed += [longer] if rest and matcher.accepts(rest) else []
    return Healing(healed, healed_bytes, mask_of(allowed, vocabulary.size))
