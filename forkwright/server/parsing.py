"""Decodes the JSON that clients send, in time that is linear in its size."""

import codecs
from typing import TypeVar

import msgspec
import numpy as np

from forkwright.protocol.errors import InputError
from forkwright.server.service import Limits

T = TypeVar("T")

_QUOTE = ord('"')
_DEPTH_STEPS = bytes.maketrans(b"[{:]}", b"\x01\x01\x00\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{:]}"'))
# Tables by byte. A high surrogate is \ud800 to \udbff, and a low one \udc00 to \udfff.
_IS_HEX, _IS_HIGH, _IS_LOW = (
    np.isin(range(256), list(digits)) for digits in (b"0123456789abcdef", b"89ab", b"cdef")
)


def decode_body(body: bytes, shape: type[T], limits: Limits | None) -> T:
    """The body as a msgspec type, or an `InputError` that says what is wrong with it."""
    if limits and sum(map(body.count, b"[{:")) > limits.max_nesting:
        _check_structure(body, limits)
    try:
        return decode_json(body.removeprefix(codecs.BOM_UTF8), shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"Bad request body: {error!s:.300}") from None


def decode_json(data: bytes, shape: type[T]) -> T:
    """Decodes JSON, with U+FFFD for each lone surrogate. Clients that cut UTF-16 text leave half an emoji."""
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError:
        return msgspec.json.decode(_replace_lone_surrogates(data), type=shape)


def _replace_lone_surrogates(data: bytes) -> bytes:
    """Uses numpy, since a regex would hold the GIL throughout a body of a million escapes."""
    # With escaped backslashes blanked out, every backslash starts an escape.
    codes = np.frombuffer(data.replace(b"\\\\", b"  ").lower(), np.uint8)
    starts = np.flatnonzero((codes[:-5] == ord("\\")) & (codes[1:-4] == ord("u")) & (codes[2:-3] == ord("d")))
    starts = starts[_IS_HEX[codes[starts + 4]] & _IS_HEX[codes[starts + 5]]]
    is_high, is_low = _IS_HIGH[codes[starts + 3]], _IS_LOW[codes[starts + 3]]
    pairs = np.flatnonzero(is_high[:-1] & is_low[1:] & (np.diff(starts) == len(rb"\ud800")))
    is_high[pairs] = is_low[pairs + 1] = False
    lone, repaired = starts[is_high | is_low], np.frombuffer(data, np.uint8).copy()
    for offset, digit in enumerate(b"fffd", start=2):
        repaired[lone + offset] = digit
    return repaired.tobytes()


def _check_structure(body: bytes, limits: Limits) -> None:
    """Counts on the raw bytes, since the parser recurses, and holds the GIL until it has built everything."""
    structure = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    codes = np.frombuffer(structure, np.int8)
    is_quote = codes == _QUOTE
    steps = codes[~(is_quote | np.logical_xor.accumulate(is_quote))]
    if steps.cumsum(dtype=np.int32).max(initial=0) > limits.max_nesting:
        raise InputError(f"The body is nested more than {limits.max_nesting} deep")
    if np.count_nonzero(steps >= 0) > limits.max_json_nodes:
        raise InputError(f"The body has more than {limits.max_json_nodes} arrays, objects and keys")
