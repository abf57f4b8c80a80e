"""A checkpoint's image processor and vision encoder. Importing this imports transformers."""

import hashlib
import io
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from transformers import MODEL_MAPPING
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from forkwright.grammar.vocabulary import Vocabulary
from forkwright.hub.files import cached_revision, find_file, read_object
from forkwright.protocol.errors import InputError, ModelError
from forkwright.protocol.images import Image
from forkwright.runtime.images.families import VISION_FAMILIES, Inputs
from forkwright.runtime.images.layout import ImageLayout
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.devices import choose_device
from forkwright.runtime.models.general.classes import read_config
from forkwright.runtime.models.general.weights import class_without, load_pretrained, without_progress_bars
from forkwright.runtime.models.quantized.schemes import take_index
from forkwright.runtime.options import RuntimeOptions

_THUMBNAIL = (160, 160)


class Vision:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, options: RuntimeOptions) -> None:
        name, config_file = checkpoint.name, find_file(checkpoint.name, "config.json")
        assert config_file
        take_index(name, fields := read_object(config_file))
        self._checkpoint = checkpoint
        self._config = read_config(fields)
        self._config.audio_config = None  # Gemma 4 would load an audio encoder too.
        self._longest_side = options.max_image_side
        self._device = choose_device(options)
        self._dtype = getattr(
            torch, options.dtype or ("float32" if self._device.type == "cpu" else "bfloat16")
        )
        try:
            self.family = VISION_FAMILIES[self._config.model_type](
                self._config, lambda token: vocabulary.display_text([token])
            )
            # Pillow's resizing, so that results do not depend on whether torchvision is installed.
            self._processor = AutoImageProcessor.from_pretrained(
                name, revision=cached_revision(name) or "main", trust_remote_code=False, backend="pil"
            )
        except (OSError, ValueError, IndexError) as error:
            raise ModelError(f"Cannot load the image processor of {name!r}: {error!s:.300}") from error
        self._options = self.family.options(self._processor, self._longest_side)

    def lay_out(self, image: Image) -> ImageLayout:
        picture = self._picture(image)
        inputs = self._inputs(picture)
        digest = hashlib.sha256(
            repr((picture.size, self._options, self._processor.to_json_string())).encode()
        )
        digest.update(picture.tobytes())
        picture.thumbnail(_THUMBNAIL)
        picture.save(thumbnail := io.BytesIO(), "JPEG")
        spelled, grid = self.family.spell(inputs), self.family.grid(inputs)
        return ImageLayout(digest.digest()[:16], spelled, grid, thumbnail.getvalue())

    @torch.inference_mode()
    def encode(self, image: Image) -> NDArray[np.float32]:
        """Its positions by levels by the decoder's hidden size."""
        inputs = self._inputs(self._picture(image))
        given = {name: inputs[name].to(self._device) for name in self.family.encoder_inputs if name in inputs}
        given["pixel_values"] = given["pixel_values"].to(self._dtype)
        output = self._encoder.get_image_features(**given, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # By its version, transformers gives a level as rows, or as a block of rows for each image.
        return torch.stack([torch.vstack(list(level)) for level in levels], dim=1).float().cpu().numpy()

    def _picture(self, image: Image) -> PIL.Image.Image:
        picture = image.pixels()
        if side := self._longest_side:
            picture.thumbnail((side, side), PIL.Image.Resampling.LANCZOS)
        return picture

    def _inputs(self, picture: PIL.Image.Image) -> Inputs:
        try:
            inputs: Inputs = self._processor([picture], return_tensors="pt", **self._options)
        except (ValueError, ZeroDivisionError) as error:
            width, height = picture.size
            raise InputError(
                f"This model cannot read an image of {width} × {height} pixels: {error}"
            ) from None
        return inputs

    @cached_property
    def _encoder(self) -> Any:
        checkpoint, family = self._checkpoint, self.family
        model_class = class_without(MODEL_MAPPING[type(self._config)], [family.text_model])
        stored = checkpoint.index(checkpoint.weight_files())
        others = (family.text_model, "lm_head", "mtp.", "audio")
        own = {name: tensor for name, tensor in stored.items() if not any(part in name for part in others)}
        try:
            with without_progress_bars():
                return load_pretrained(model_class, self._config, own, self._dtype).to(self._device)
        except torch.OutOfMemoryError as error:
            raise ModelError("The vision encoder does not fit in memory: lower kv_cache_tokens") from error
