"""A value with its confidence, as the steps of an extraction pass it on."""

from dataclasses import dataclass, field
from typing import Any

from jsonpointer import set_pointer

from forkwright.programs.extraction.task import as_json
from forkwright.protocol.events import Details, FieldDetails


@dataclass
class Reading:
    value: Any
    """As JSON data."""
    confidence: float
    fields: dict[str, FieldDetails] = field(default_factory=dict)
    probabilities: dict[str, float] = field(default_factory=dict)

    def confidence_of(self, pointer: str) -> float:
        known = self.fields.get(pointer, FieldDetails()).confidence
        return self.confidence if known is None else known

    def revise(self, pointer: str, value: Any, confidence: float, overruled: bool) -> None:
        """Replace one field, and rescale the confidence of all that holds it."""
        ratio = confidence / max(self.confidence_of(pointer), 1e-30)
        self.value = set_pointer(self.value, pointer, value) if pointer else value
        self.confidence = min(self.confidence * ratio, confidence)
        self.fields[pointer] = FieldDetails(confidence, overruled)
        for outer in [each for each in self.fields if pointer.startswith(f"{each}/")]:
            is_overruled = any(
                one.overruled for inner, one in self.fields.items() if inner.startswith(f"{outer}/")
            )
            self.fields[outer] = FieldDetails(
                min(self.confidence_of(outer) * ratio, confidence), is_overruled
            )

    def details(self) -> Details:
        return Details(
            as_json(self.value),
            "stop",
            confidence=self.confidence,
            fields=self.fields,
            probabilities=self.probabilities,
        )
