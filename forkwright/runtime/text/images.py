"""Spells out the images in a rendered prompt, and finds their positions among its token ids."""

from collections.abc import Sequence
from itertools import islice

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.protocol.errors import InputError
from forkwright.protocol.transcript import Transcript
from forkwright.runtime.images.layout import ImageLayout, PlacedImage
from forkwright.runtime.images.reader import ImageReader
from forkwright.runtime.text.markup import IMAGE
from forkwright.runtime.text.renderer import Part
from forkwright.runtime.text.template import ChatTemplate


class ImageSpeller:
    """For one transcript. Creating it raises if the model cannot read images."""

    def __init__(
        self, transcript: Transcript, reader: ImageReader, vocabulary: Vocabulary, template: ChatTemplate
    ) -> None:
        self._images = [image for turn in transcript.turns for image in turn.images]
        for image in self._images:
            image.check()
        self._reader = reader
        self._family = reader.vision(vocabulary).family
        self._slot = vocabulary.display_text([self._family.token])
        self._template = template
        self._layouts: list[ImageLayout] = []
        self._positions: list[int] = []

    def with_placeholders(self, parts: Sequence[Part]) -> list[Part]:
        """The template has written most of them, but it does not see an open turn."""
        text = self._template.image_text() or self._family.placeholder
        return [part.replace(IMAGE, text) if isinstance(part, str) else part for part in parts]

    def spelled_out(self, parts: Sequence[Part]) -> list[Part]:
        parts, placeholder = self.with_placeholders(parts), self._family.placeholder
        if (count := sum(part.count(placeholder) for part in parts if isinstance(part, str))) != len(
            self._images
        ):
            raise InputError(f"The model's chat template shows {count} of the {len(self._images)} images")
        self._layouts = list(map(self._reader.lay_out, self._images))
        texts = (layout.text for layout in self._layouts)

        def spell(part: str) -> str:
            first, *rest = part.split(placeholder)
            return first + "".join(next(texts) + after for after in rest)

        return [spell(part) if isinstance(part, str) else part for part in parts]

    def note(self, ids: list[int], start: int) -> None:
        """Look for embeddings' positions in the ids of a string. Generated ids may have that token too."""
        self._positions += [at for at, token in enumerate(ids, start) if token == self._family.token]

    def placed(self, offset: int) -> tuple[PlacedImage, ...]:
        """`offset` counts the tokens that were put before those that `note` has seen."""
        positions = (offset + position for position in self._positions)
        return tuple(
            PlacedImage(image, layout, list(islice(positions, layout.text.count(self._slot))))
            for image, layout in zip(self._images, self._layouts, strict=True)
        )
