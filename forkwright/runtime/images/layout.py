"""What is known of an image before it is encoded, and its place in a prompt."""

from typing import NamedTuple

from forkwright.protocol.images import Image


class ImageLayout(NamedTuple):
    digest: bytes
    """Of its pixels and of their processing, so the same picture in another file is the same image."""
    text: str
    """What a prompt has for it: a control token for each embedding, with the family's markers."""
    grid: tuple[int, int] | None
    thumbnail: bytes


class PlacedImage(NamedTuple):
    image: Image
    layout: ImageLayout
    positions: list[int]
    """Those that get its embeddings. Markers may stand between them."""
