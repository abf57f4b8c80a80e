"""`connect`: programs that run here, on tokens and pages that stay on a server."""

from forkwright.programs.client import Client
from forkwright.programs.remote.backend import RemoteBackend
from forkwright.programs.remote.endpoint import Endpoint
from forkwright.protocol.leases import DEFAULT_SECONDS


def connect(url: str, api_key: str | None = None, *, lease_seconds: float = DEFAULT_SECONDS) -> Client:
    """Use a `forkwright serve` process in place of a `Runtime`. Python and tools still run here.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        api_key: The server's `--api-key`, if it has one.
        lease_seconds: How long either side may be silent before the other gives it up. The lease is
            renewed in the background, so this does not limit how long a program or a tool may take.
    """
    return Client(RemoteBackend(Endpoint(url, api_key, lease_seconds)))
