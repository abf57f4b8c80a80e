"""What reading images asks of a family's decoder."""

from dataclasses import dataclass
from typing import Any

from forkwright.runtime.models.families.config import FULL, SLIDING


@dataclass(frozen=True)
class ImageSupport:
    levels: int = 1
    """Of `ImageRows.features`."""
    bidirectional_layers: tuple[str, ...] = ()
    """The types of layer in which an image's rows all see each other."""
    span: int = 0
    """With such layers, the most rows of an image. They must be in one step."""


def causal(config: Any) -> ImageSupport:
    return ImageSupport()


def gemma_3(config: Any) -> ImageSupport:
    return ImageSupport(1, (FULL, SLIDING), config.mm_tokens_per_image)


def gemma_4(config: Any) -> ImageSupport:
    if config.text_config.use_bidirectional_attention != "vision":
        return ImageSupport()
    return ImageSupport(1, (SLIDING,), getattr(config, "vision_soft_tokens_per_image", None) or 280)


def qwen_3_vl(config: Any) -> ImageSupport:
    """Some of the vision encoder's inner layers each give another level."""
    return ImageSupport(1 + len(config.vision_config.deepstack_visual_indexes))
