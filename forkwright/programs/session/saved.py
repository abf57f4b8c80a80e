"""A state's file: JSON with its transcript, its variables and the model that they belong to."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import pydantic_core
from msgspec.structs import replace

from forkwright.programs.schemas.type_names import TypeName
from forkwright.programs.schemas.value_types import ValueType, value_type_of
from forkwright.programs.session.branch import BranchHandle
from forkwright.programs.session.client_session import PendingResult
from forkwright.protocol import operations as ops
from forkwright.protocol.errors import InputError
from forkwright.protocol.events import Details, Saved
from forkwright.protocol.transcript import ModelIdentity, Transcript

FORMAT = "forkwright.state"
VERSION = 1

_EDITED = "its conversation fails its checksum. To change one, give its messages to fw.messages"

FilePath = str | os.PathLike[str]


class _Variable(msgspec.Struct, omit_defaults=True):
    details: Details
    json: str | None = None
    """The value, unless it is the text in `details`."""
    type: TypeName = TypeName("Any")

    @classmethod
    def of(cls, pending: PendingResult) -> Self:
        details, value_type = pending.future.result(), pending.value_type
        if value_type is None:
            return cls(details)
        json, name = value_type.to_json(details.text), TypeName.of(value_type.annotation)
        # A name does not hold the validators of an `Annotated`, so their result is saved instead.
        with suppress(Exception):  # A user's validator may raise anything.
            if (value := value_type.validate(details.text)) != value_type_of(name.find()).validate(json):
                json = pydantic_core.to_json(value).decode()
        return cls(details, json, name)

    def value_type(self) -> ValueType | None:
        """Its annotation is the type's name, which is looked up only when the value is read."""
        if (json := self.json) is None:
            return None
        return ValueType(
            True, self.type, lambda _: value_type_of(self.type.find()).validate(json), lambda _: json
        )


class _Header(msgspec.Struct):
    format: str
    version: int


class StateFile(_Header):
    model: ModelIdentity
    transcript: Transcript
    variables: dict[str, _Variable]
    messages: list[dict[str, Any]]
    """The transcript as `State.messages` gives it, for other models and other tools. It is not read back."""
    checksum: str | None = None

    @classmethod
    def of(cls, saved: Saved, variables: Mapping[str, PendingResult]) -> Self:
        """Variables whose calls failed are left out."""
        kept = {name: _Variable.of(one) for name, one in variables.items() if not one.future.exception()}
        return cls(FORMAT, VERSION, saved.model, saved.transcript, kept, saved.transcript.messages())

    @classmethod
    def read(cls, path: FilePath) -> Self:
        try:
            data = Path(os.path.expanduser(path)).read_text("utf-8-sig")
            header = msgspec.json.decode(data, type=_Header)
            if (header.format, header.version) == (FORMAT, VERSION):
                state = msgspec.json.decode(data, type=cls)
                if state.checksum not in (None, _checksum(data)):
                    raise ValueError(_EDITED)
                return state
        except (OSError, TypeError) as error:
            raise InputError(f"Cannot read the saved state {str(path)!r:.200}: {error}") from None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(f"{str(path)!r} is not a saved state, or is damaged: {error!s:.200}") from None
        raise InputError(
            f"{str(path)!r} has version {header.version} of the format {header.format!r:.60}, but this "
            f"Forkwright reads version {VERSION} of {FORMAT!r}"
        )

    def write(self, path: FilePath) -> None:
        """The file is replaced at once, so a process that is killed leaves the earlier state whole."""
        try:
            target = Path(os.path.expanduser(path)).resolve()
            with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
                with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                    file.write(self._encoded())
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(file.name, target)
        except (OSError, TypeError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"Cannot save the state to {str(path)!r:.200}: {reason}") from None

    def _encoded(self) -> bytes:
        encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
        return encode(replace(self, checksum=_checksum(encode(self))))

    def restore(self, handle: BranchHandle) -> dict[str, PendingResult]:
        """Sends the transcript, and returns the variables."""
        handle.send(ops.Restore(handle.number, self.transcript, self.model))
        variables = {}
        for name, variable in self.variables.items():
            variables[name] = handle.new_result(name, value_type=variable.value_type())
            variables[name].future.set_result(variable.details)
        return variables


def _checksum(data: str | bytes) -> str:
    """Text that was edited would no longer be what its token ids spell. Indentation does not count."""
    fields = msgspec.json.decode(data)
    conversation = msgspec.json.encode([fields["transcript"], fields["messages"]], order="sorted")
    return hashlib.sha256(conversation).hexdigest()
