"""A runtime's access to images. It loads nothing until the first one, and works on each only once."""

import asyncio
import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.digests import weight_digests
from forkwright.hub.disk_cache import DiskCache
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.images import Image
from forkwright.runtime.engine.images import EncodedImage, PromptImages
from forkwright.runtime.images.layout import ImageLayout, PlacedImage
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from forkwright.runtime.images.vision import Vision

VERSION = 1
"""Of the features in the disk tier."""

_LAYOUTS = 1024
_FEATURE_BYTES = 2**30

Features = NDArray[np.float32]


class ImageReader:
    """Encoding has a thread of its own, where torch releases the GIL, so the engine goes on stepping."""

    def __init__(self, checkpoint: Checkpoint, options: RuntimeOptions, folder: DiskCache | None) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self._folder = folder
        self._vision: Vision | None = None
        self._layouts: LRUCache[bytes, ImageLayout] = LRUCache(_LAYOUTS)
        self._features: LRUCache[object, Features] = LRUCache(_FEATURE_BYTES, lambda each: each.nbytes)
        self._laying_out, self._caching = threading.Lock(), threading.Lock()
        self._encoding = ThreadPoolExecutor(1, "forkwright-vision")

    def vision(self, vocabulary: Vocabulary) -> "Vision":
        """Its first call takes seconds, so it is not for the engine's thread."""
        if self._checkpoint.summary.image_span is None:
            raise InputError(
                f"The model {self._checkpoint.name!r} cannot read images. Those that can are SmolVLM, "
                "Qwen3-VL, Qwen3.5, Gemma 3, Gemma 4 and Mistral 3, from safetensors files"
            )
        with self._laying_out:
            from forkwright.runtime.images.vision import Vision

            self._vision = self._vision or Vision(self._checkpoint, vocabulary, self._options)
            return self._vision

    def lay_out(self, image: Image) -> ImageLayout:
        assert self._vision
        key = hashlib.sha256(image.data).digest()
        with self._laying_out:
            if key not in self._layouts:
                self._layouts[key] = self._vision.lay_out(image)
            return self._layouts[key]

    async def encode(self, placed: Sequence[PlacedImage], salt: str | None) -> PromptImages:
        """Features are cached by salt, as pages are, so that timing hides other tenants' images."""
        assert self._vision
        span, encoded = self._checkpoint.summary.image_span or 0, []
        for each in placed:
            if span and len(each.positions) > span:
                raise ModelError(
                    f"The image processor gives {len(each.positions)} tokens, but the config {span}"
                )
            if (features := self._cached(each, salt)) is None:
                features = await asyncio.wrap_future(self._encoding.submit(self._encode, each, salt))
            encoded.append(EncodedImage(each.layout.digest, each.positions, features, each.layout.grid))
        return PromptImages(encoded, self._vision.family.decoder_token, is_bidirectional=span > 0)

    def close(self) -> None:
        self._encoding.shutdown(cancel_futures=True)
        self._vision = None
        self._features.clear()

    def _cached(self, placed: PlacedImage, salt: str | None) -> Features | None:
        with self._caching:
            return self._features.get((placed.layout.digest, salt))

    def _encode(self, placed: PlacedImage, salt: str | None) -> Features:
        """Forks ask together. Those after the first find its result."""
        if (features := self._cached(placed, salt)) is None:
            features = self._through_disk(placed, salt)
            if len(features) != len(placed.positions):
                raise ModelError(
                    f"An image has {len(features)} embeddings, but {len(placed.positions)} tokens"
                )
            with self._caching:
                if features.nbytes <= _FEATURE_BYTES:
                    self._features[placed.layout.digest, salt] = features
        return features

    def _through_disk(self, placed: PlacedImage, salt: str | None) -> Features:
        """Without this, a restart would find an image's pages on disk, and yet encode it."""
        assert self._vision
        if not (folder := self._folder):
            return self._vision.encode(placed.image)
        precision = self._options.device, self._options.dtype
        key = [VERSION, weight_digests(self._checkpoint.name), precision, placed.layout.digest.hex(), salt]
        if stored := folder.load(name := folder.name("image", key), tuple[tuple[int, ...], bytes]):
            return np.frombuffer(stored[1], np.float32).reshape(stored[0])
        features = self._vision.encode(placed.image)
        folder.store(name, (features.shape, features.tobytes()))
        return features
