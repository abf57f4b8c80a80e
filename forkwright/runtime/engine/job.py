"""What the engine needs from whoever owns a sequence."""

from typing import Protocol

from forkwright.protocol.step import LogitsRequest, SamplerOutput
from forkwright.runtime.engine.sequence import Sequence


class Job(Protocol):
    """The owner of a sequence. It says which logits it needs, and decides what the next tokens are."""

    sequence: Sequence

    @property
    def finished(self) -> bool: ...

    @property
    def may_run_ahead(self) -> bool:
        """Whether the job most likely goes on with its known tokens, and then with the sampled one."""

    def wanted(self, start: int, stop: int) -> list[int]:
        """The positions in this range whose logits the job needs."""

    def logits_request(self, position: int) -> LogitsRequest:
        """What to sample or score at one of those positions."""

    def commit(self, outputs: dict[int, SamplerOutput]) -> None:
        """Take a step's outputs, by position, and update the sequence's tokens and `wanted_from`.

        A job that has finished sets `wanted_from` past its last token, if it `may_run_ahead`.
        """
