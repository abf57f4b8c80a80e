"""A step's image features on the device, at fixed addresses for CUDA graphs."""

import numpy as np
import torch
from torch import Tensor

from forkwright.kernels.triton.transfers import upload
from forkwright.protocol.errors import EngineError
from forkwright.protocol.step import Chunk


class DeviceImages:
    def __init__(self, step_tokens: int, device: torch.device, dtype: torch.dtype) -> None:
        self._features = torch.empty(step_tokens, 0, device=device, dtype=dtype)
        """Rows by all of their levels. Only the rows in `_is_image` are meaningful."""
        self._is_image = torch.zeros(step_tokens, 1, dtype=torch.bool, device=device)
        self._has_images = False

    def reserve(self, width: int) -> None:
        self._features = self._features.new_zeros(len(self._features), width)

    def begin_step(self, chunks: list[Chunk]) -> None:
        if self._has_images:
            self._is_image.fill_(False)
        self._has_images, first_row = any(chunk.images for chunk in chunks), 0
        for chunk in chunks:
            for image in chunk.images:
                features = np.frombuffer(image.features, np.float32).reshape(len(image.positions), -1)
                if features.shape[1] != self._features.shape[1] or image.positions[-1] >= chunk.stop:
                    raise EngineError("The plan has an image that does not fit the model or its chunk")
                rows = upload(np.array(image.positions) + (first_row - chunk.start), self._features.device)
                self._features[rows] = upload(features.copy(), rows.device).to(self._features.dtype)
                self._is_image.index_fill_(0, rows, True)
            first_row += len(chunk.tokens)

    def apply(self, rows: Tensor, level: int) -> Tensor:
        count, width = rows.shape
        features = self._features[:count, level * width : (level + 1) * width]
        return torch.where(self._is_image[:count], rows + features if level else features, rows)
