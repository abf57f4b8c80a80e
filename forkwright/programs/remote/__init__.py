"""`connect`: programs run in this process, while their tokens and KV pages stay on a server."""

from forkwright.programs.client import Client
from forkwright.programs.remote.backend import RemoteBackend
from forkwright.programs.remote.endpoint import Endpoint
from forkwright.protocol.leases import DEFAULT_SECONDS


def connect(url: str, api_key: str | None = None, *, lease_seconds: float = DEFAULT_SECONDS) -> Client:
    """Connect to a `forkwright serve` process, and return a client that runs programs as a `Runtime` does.

    Programs' Python code and their tools still run in this process.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        api_key: The server's `--api-key`, if it has one.
        lease_seconds: How long either side waits without a heartbeat before it treats the other as lost.
            Heartbeats are sent in the background, so this does not limit a program's or a tool's time.

    Raises:
        UnreachableError: No compatible server answers at `url`.
        AuthenticationError: The API key is missing or wrong.
    """
    return Client(RemoteBackend(lambda: Endpoint(url, api_key, lease_seconds)))
