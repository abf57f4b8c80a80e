"""The evidence for each label from embeddings: kernel ridge regression on the examples and the labels' names.

It weighs every example by its nearness, which is right more often than the nearest one alone. Its scores for
each example with that example left out have a closed form, so calibrating it costs nothing.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

_SHARPNESS = 1.5
"""Of the kernel, for texts at the mean distance. Embedding models differ in how far apart they put texts."""
_RIDGE = 0.15
_TEMPERATURES = np.geomspace(0.5, 40, 48)
_PRIOR_TEMPERATURE = 8.0


def log_softmax(scores: Floats) -> Floats:
    return np.asarray(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))


class Retriever:
    def __init__(self, names: Floats, examples: Floats, labels: list[int]) -> None:
        """`names` and `examples` are unit vectors, and `labels` has each example's label."""
        self._vectors = np.vstack([examples, names])
        distances = 1 - self._vectors @ self._vectors.T
        self._sharpness = _SHARPNESS / max(
            float(distances.sum()) / max(distances.size - len(distances), 1), 1e-3
        )
        inverse = np.linalg.inv(
            np.exp(-self._sharpness * distances) + _RIDGE * np.eye(len(distances), dtype=np.float32)
        )
        targets = np.eye(len(names), dtype=np.float32)[[*labels, *range(len(names))]]
        self._weights = inverse @ targets
        scores = (targets - self._weights / np.diag(inverse)[:, None])[: len(labels)]
        self._temperature = max(_TEMPERATURES, key=lambda each: _fit(each, scores, labels))
        self.held_out = log_softmax(self._temperature * scores)
        """Each example's log-probabilities, as if it were not among the examples."""

    def logprobs(self, vector: Floats) -> Floats:
        nearness = np.exp(-self._sharpness * (1 - self._vectors @ vector))
        return log_softmax(self._temperature * nearness @ self._weights)

    def nearest(self, vector: Floats) -> list[int]:
        """The examples, nearest first."""
        return list(np.argsort(-(self._vectors[: len(self.held_out)] @ vector), kind="stable"))

    def vector_of(self, example: int) -> Floats:
        return np.asarray(self._vectors[example])


def _fit(temperature: float, scores: Floats, labels: list[int]) -> float:
    """The log-likelihood of the examples' labels, with a prior that decides where they are few."""
    likelihood = log_softmax(temperature * scores)[range(len(labels)), labels].sum()
    return float(likelihood - np.log(temperature / _PRIOR_TEMPERATURE) ** 2 / 2)
