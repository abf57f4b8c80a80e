"""For each family: how a prompt spells out an image, and how its encoder is called."""

from collections.abc import Callable, Mapping
from typing import Any

Inputs = Mapping[str, Any]
"""An image processor's output for one image."""


class VisionFamily:
    """`name_of` gives a token's text."""

    text_model = "language_model"
    encoder_inputs: tuple[str, ...] = ("pixel_values",)

    def __init__(self, config: Any, name_of: Callable[[int], str]) -> None:
        self._config = config
        self._name_of = name_of
        self.token: int = config.image_token_id
        """The token at the positions that get the image's embeddings."""
        self._slot = name_of(self.token)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self._slot

    @property
    def decoder_token(self) -> int:
        """The token that the decoder gets at those positions."""
        return self.token

    def options(self, processor: Any, longest_side: int | None) -> dict[str, Any]:
        return {}

    def spell(self, inputs: Inputs) -> str:
        """What takes the placeholder's place."""
        raise NotImplementedError

    def grid(self, inputs: Inputs) -> tuple[int, int] | None:
        """For M-RoPE, the rows and the columns that the image's positions form."""
        return None


class Idefics3(VisionFamily):
    """Tiles row by row, and then the whole image as one more."""

    text_model = "text_model"
    encoder_inputs = ("pixel_values", "pixel_attention_mask")

    def options(self, processor: Any, longest_side: int | None) -> dict[str, Any]:
        """Its processor also enlarges a small image to its own size, so that must be lowered too."""
        side = min(longest_side or processor.size["longest_edge"], processor.size["longest_edge"])
        return {"return_row_col_info": True, "size": {"longest_edge": side}}

    def spell(self, inputs: Inputs) -> str:
        vision, edge = self._config.vision_config, "<fake_token_around_image>"
        tile = self._slot * (vision.image_size // vision.patch_size // self._config.scale_factor) ** 2
        rows, columns = (range(1, int(inputs[key][0][0]) + 1) for key in ("rows", "cols"))
        lines = ["".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows]
        return "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img>{tile}{edge}"])


class Qwen(VisionFamily):
    encoder_inputs = ("pixel_values", "image_grid_thw")

    def spell(self, inputs: Inputs) -> str:
        rows, columns = self.grid(inputs)
        return self._slot * (rows * columns)

    def grid(self, inputs: Inputs) -> tuple[int, int]:
        _, rows, columns = (
            inputs["image_grid_thw"][0] // self._config.vision_config.spatial_merge_size
        ).tolist()
        return rows, columns


class Gemma3(VisionFamily):
    @property
    def placeholder(self) -> str:
        return self._name_of(self._config.boi_token_id)

    def options(self, processor: Any, longest_side: int | None) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def spell(self, inputs: Inputs) -> str:
        end = self._name_of(self._config.eoi_token_id)
        return f"\n\n{self.placeholder}{self._slot * self._config.mm_tokens_per_image}{end}\n\n"


class Gemma4(VisionFamily):
    encoder_inputs = ("pixel_values", "image_position_ids")

    @property
    def decoder_token(self) -> int:
        """Its per-layer embeddings look an image's positions up as padding."""
        return int(self._config.text_config.pad_token_id or 0)

    def spell(self, inputs: Inputs) -> str:
        start, end = map(self._name_of, (self._config.boi_token_id, self._config.eoi_token_id))
        return start + self._slot * int(inputs["num_soft_tokens_per_image"][0]) + end


class Mistral3(VisionFamily):
    encoder_inputs = ("pixel_values", "image_sizes")

    def options(self, processor: Any, longest_side: int | None) -> dict[str, Any]:
        return {"patch_size": self._merged_patch}

    def spell(self, inputs: Inputs) -> str:
        rows, columns = (int(side) // self._merged_patch for side in inputs["image_sizes"][0])
        return "[IMG_BREAK]".join([self._slot * columns] * rows) + "[IMG_END]"

    @property
    def _merged_patch(self) -> int:
        return int(self._config.vision_config.patch_size * self._config.spatial_merge_size)


VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mistral3": Mistral3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
}
