"""A runtime's embedding model, which is loaded when it is first needed."""

import threading
from typing import TYPE_CHECKING

from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Embeddings
from forkwright.protocol.operations import MAX_EMBEDDED_TEXTS, Embed
from forkwright.protocol.transcript import check_text
from forkwright.runtime.options import DEFAULT_EMBEDDING_MODEL

if TYPE_CHECKING:
    from forkwright.runtime.models.embedding import EmbeddingModel


class Embedder:
    """Any thread may call it. Calls take turns, since each uses every core."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._model: EmbeddingModel | None = None
        self._lock = threading.Lock()
        if name not in (DEFAULT_EMBEDDING_MODEL, "none"):  # A mistaken name should fail at the start.
            self._loaded()

    def embed(self, request: Embed) -> Embeddings:
        if self._name == "none":
            raise InputError("This runtime has no embedding model: it was started with embedding_model none")
        if len(request.texts) > MAX_EMBEDDED_TEXTS:
            raise InputError(f"A request may embed {MAX_EMBEDDED_TEXTS} texts, not {len(request.texts)}")
        for text in request.texts:
            check_text(text)
        with self._lock:
            return self._loaded().embed(request.texts, request.truncate)

    def _loaded(self) -> "EmbeddingModel":
        from forkwright.runtime.models.embedding import EmbeddingModel

        self._model = self._model or EmbeddingModel(self._name)
        return self._model
