"""A connection to Ray: to the user's cluster, or to a private one that lasts as long as the command."""

import logging
import os
import secrets
import site
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from forkwright.protocol.errors import UnreachableError
from forkwright.server.replicas.backend import ReplicaBackend
from forkwright.server.replicas.config import ReplicaConfig
from forkwright.server.replicas.dispatcher import Dispatcher
from forkwright.server.replicas.routing import Router

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # It takes SIGTERM for a crash, and aborts the process three seconds later, in the middle of cleaning up.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
_PRIVATE = {
    # Despite its name, this holds on Linux too: the node's address is then loopback, with no search for one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Whoever can reach Ray's ports can run code, and the machine's other users can reach loopback.
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def start(model: str, config: ReplicaConfig, router: Router | None = None) -> ReplicaBackend:
    """Returns once every replica has loaded the model. Closing the back end stops them all.

    Call it on the main thread: Ray's processes die with the thread that starts them.
    """
    with ExitStack() as undo:
        undo.enter_context(_environment(_QUIET))
        undo.enter_context(_private_ray() if config.ray_address is None else _joined_ray(config.ray_address))
        # Ray reads its settings as it is imported.
        from forkwright.server.replicas.deployment import deployed

        remotes = undo.enter_context(deployed(model, config))
        dispatcher = Dispatcher(remotes[: config.replicas], remotes[config.replicas :], router or Router())
        return ReplicaBackend(dispatcher, undo.pop_all().close)


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    try:
        _check_reachable(address)
        _connect(address)
    except Exception as error:  # Ray has many, and some have no base in common.
        raise UnreachableError(f"Cannot join the Ray cluster at {address!r}: {error}") from None
    import ray

    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 2**16:
        raise ValueError("give the HOST:PORT that `ray start` printed, or auto")
    socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextmanager
def _private_ray() -> Iterator[None]:
    # Not under TMPDIR, which may be too long a path for the sockets that go inside.
    with (
        TemporaryDirectory(prefix="forkwright-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        _environment(_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}),
    ):
        import ray

        others = set(psutil.Process().children())
        started = None
        try:
            _start_private(Path(folder))
            started = set(psutil.Process().children()) - others
            yield
        finally:
            processes = _with_descendants(started or set(psutil.Process().children()) - others)
            ray.shutdown()
            _end(processes)


def _start_private(folder: Path) -> None:
    """Even with statistics and the dashboard off, Ray asks the clouds' metadata addresses where it is.

    It does not if its home folder describes the cluster, so it gets such a home. Workers get the real one.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    workers = {"env_vars": {"HOME": str(Path.home()), "PYTHONWARNINGS": "ignore::DeprecationWarning"}}
    with _environment({"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}):
        _connect(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # Finding one, it would ask a metadata address about it.
            runtime_env=workers,
            _temp_dir=str(folder),
        )


def _connect(address: str, **settings: Any) -> None:
    import ray

    ray.init(address, logging_level=logging.ERROR, **settings)


def _with_descendants(parents: set[psutil.Process]) -> list[psutil.Process]:
    processes = list(parents)
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            processes += parent.children(recursive=True)
    return processes


def _end(processes: list[psutil.Process]) -> None:
    """Ray leaves its workers to notice that it has gone."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
