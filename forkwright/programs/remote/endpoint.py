"""The HTTP requests of a remote client. Every failure is raised as an `fw.Error`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx
import msgspec

from forkwright.protocol import leases
from forkwright.protocol.errors import Error, Failure, InputError, NotFoundError, UnreachableError

_CONNECT_SECONDS = 10


class _ErrorResponse(msgspec.Struct):
    error: Failure


class Endpoint:
    def __init__(self, url: str, api_key: str | None, seconds: float) -> None:
        if not (isinstance(seconds, int | float) and leases.MIN_SECONDS <= seconds <= leases.MAX_SECONDS):
            bounds = f"{leases.MIN_SECONDS:g} to {leases.MAX_SECONDS:g}"
            raise InputError(f"lease_seconds must be from {bounds}, not {seconds!r}")
        self.seconds = seconds
        self._base = _base_of(url)
        self._name = f"{self._base.scheme}://{self._base.netloc.decode()}"
        self._http = httpx.Client(
            base_url=self._base,
            headers=_headers(api_key),
            timeout=httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            limits=httpx.Limits(max_connections=None),
        )

    def server_info(self) -> leases.ServerInfo:
        with self._translating_errors():
            content = self._checked(self._http.get(leases.ROUTE)).content
            if (version := msgspec.json.decode(content, type=dict).get("version")) != leases.VERSION:
                raise UnreachableError(
                    f"{self._name} speaks version {version!r:.20} of the protocol, and this client "
                    f"version {leases.VERSION}: install the same Forkwright on both"
                )
            return msgspec.json.decode(content, type=leases.ServerInfo)

    def take_lease(self, commands: bytes) -> tuple[str, Iterator[leases.EventBatch]]:
        """Start a lease with its first commands. Returns its route and its stream of event batches."""
        request = self._http.build_request(
            "POST", leases.ROUTE, params={"seconds": self.seconds}, content=commands
        )
        with self._translating_errors():
            response = self._checked(self._http.send(request, stream=True))
        return response.headers.get("location", ""), self._event_batches(response)

    def post(self, route: str, commands: bytes) -> None:
        with self._translating_errors():
            self._checked(self._http.post(route, content=commands))

    def close(self) -> None:
        self._http.close()

    def _event_batches(self, response: httpx.Response) -> Iterator[leases.EventBatch]:
        decoder, rest = msgspec.json.Decoder(leases.EventBatch | _ErrorResponse), b""
        with self._translating_errors(), closing(response):
            # Not `iter_lines`, which also splits at Unicode line separators that JSON strings may contain.
            for chunk in response.iter_bytes():
                *events, rest = (rest + chunk).split(b"\n\n")
                for event in events:
                    batch = decoder.decode(event.removeprefix(b"data: "))
                    if isinstance(batch, _ErrorResponse):
                        raise batch.error.error()
                    yield batch

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        try:
            error = msgspec.json.decode(response.read(), type=_ErrorResponse).error.error()
        except (msgspec.DecodeError, msgspec.ValidationError):
            error = UnreachableError(
                f"{self._name} answered {response.status_code}, and not as Forkwright does"
            )
        if isinstance(error, NotFoundError):
            raise UnreachableError(str(error))
        if response.status_code == httpx.codes.NOT_FOUND:
            raise UnreachableError(f"No Forkwright server answers at {self._name}{self._base.path}")
        raise error

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UnreachableError(f"Cannot connect to {self._name}: {error}") from None
        except httpx.TimeoutException:
            raise UnreachableError(f"{self._name} has not answered for {self.seconds:g} s") from None
        except httpx.HTTPError as error:
            raise UnreachableError(f"The connection to {self._name} broke: {error}") from None
        except (msgspec.DecodeError, msgspec.ValidationError) as error:
            raise UnreachableError(f"{self._name} did not answer as Forkwright does: {error}") from None


def _base_of(url: str) -> httpx.URL:
    """Parse the server's address. A trailing `/v1`, as OpenAI clients use, is accepted."""
    try:
        base = httpx.URL(str(url).rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise InputError(f"Bad server address {url!r:.80}: {error}") from None
    if base.scheme not in ("http", "https") or not base.host:
        raise InputError(f"A server's address is like 'http://127.0.0.1:8000', not {url!r:.80}")
    return base


def _headers(api_key: str | None) -> dict[bytes, bytes]:
    headers = {b"Content-Type": b"application/json"}
    if api_key is None:
        return headers
    # Checked here, because the HTTP library's error message would quote the key.
    if not (isinstance(api_key, str) and api_key and api_key.isprintable() and api_key == api_key.strip()):
        raise InputError("api_key must be one line of text, with no space around it")
    return headers | {b"Authorization": f"Bearer {api_key}".encode()}
