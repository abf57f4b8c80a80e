"""The engine that a command runs on: a model in this process or on replicas, or a server."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import forkwright as fw
from forkwright.cli.fingerprint import fingerprint, result_flags
from forkwright.hub.digests import model_files
from forkwright.programs.client import Client
from forkwright.programs.remote.endpoint import Endpoint
from forkwright.protocol.errors import InputError
from forkwright.runtime.options import OPTIONS, RuntimeOptions

if TYPE_CHECKING:
    from forkwright.server.replicas.config import ReplicaConfig

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Target:
    model: str | None
    url: str | None
    api_key: str | None
    runtime: dict[str, Any]
    cluster_config: "ReplicaConfig | None"

    def __post_init__(self) -> None:
        if (self.model is None) == (self.url is None):
            raise InputError("Give either --model, as in HuggingFaceTB/SmolLM2-360M-Instruct, or --url")
        if self.url and self.cluster_config:
            raise InputError("--replicas goes with --model: a server at --url has its own")

    def open(self) -> Client:
        if self.model is None:
            if given := [name for name, value in self.runtime.items() if value != OPTIONS[name].default]:
                flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
                print(
                    f"forkwright: The server at --url has its own options. Ignored: {flags}", file=sys.stderr
                )
            return fw.connect(str(self.url), api_key=self.api_key)
        if not self.cluster_config:
            return fw.Runtime(self.model, **self.runtime)
        from forkwright.server.replicas.cluster import start

        return Client(start(self.model, self.cluster_config))

    def files(self) -> list[Path]:
        return model_files(self.model) if self.model else []

    def flags(self) -> dict[str, Any]:
        """The part of the fingerprint that is known before the model loads."""
        return result_flags(RuntimeOptions(**self.runtime)) if self.model else {}

    def fingerprint(self) -> dict[str, Any]:
        if self.model is not None:
            return fingerprint(self.model, RuntimeOptions(**self.runtime))
        card = _ModelsEndpoint(str(self.url), self.api_key, _TIMEOUT_SECONDS).base_model()
        # A server from before fingerprints tells only the model's name.
        return card.fingerprint or {"model": card.id}


class _ModelCard(msgspec.Struct):
    id: str
    fingerprint: dict[str, Any] = {}


class _ModelCards(msgspec.Struct):
    data: list[_ModelCard]


class _ModelsEndpoint(Endpoint):
    def base_model(self) -> _ModelCard:
        with self._translating_errors(), self._http as http:
            response = self._checked(http.get("/v1/models"))
            return msgspec.json.decode(response.content, type=_ModelCards).data[0]
