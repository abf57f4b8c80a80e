"""How much of each workload's time the CPU kernels take, as a client that streams over HTTP sees it.

python benchmarks/overhead.py [MODEL [FLAGS OF forkwright serve]]
"""

import multiprocessing
import random
import socket
import sys
import time
from contextlib import closing

from forkwright.cli import app
from forkwright.cli.bench.over_http import OverHttp
from forkwright.cli.bench.workloads import WORKLOADS, BenchRequest, Script
from forkwright.protocol.errors import InputError

ROUNDS = 3


def serve(arguments: list[str], kernel_seconds) -> None:
    from forkwright.kernels.cpu.graph import KernelGraph

    run = KernelGraph.run

    def timed(graph: KernelGraph) -> None:
        started = time.perf_counter()
        run(graph)
        kernel_seconds.value += time.perf_counter() - started

    KernelGraph.run = timed
    app(["serve", *arguments])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connect(port: int, server: multiprocessing.Process) -> OverHttp:
    while server.is_alive():
        try:
            return OverHttp(f"http://127.0.0.1:{port}")
        except InputError:
            time.sleep(0.5)
    sys.exit("The server did not start")


def report(client: OverHttp, kernel_seconds) -> None:
    client.run([Script([[BenchRequest("Ready?", 16, {"type": "boolean"})]])])
    print("workload  seconds  outside kernels")
    for name, workload in WORKLOADS.items():
        kernel_seconds.value, started = 0.0, time.perf_counter()
        for number in range(ROUNDS):
            client.run(workload(random.Random(f"{name} {number}")))
        seconds = time.perf_counter() - started
        print(f"{name:8}  {seconds / ROUNDS:7.2f}  {1 - kernel_seconds.value / seconds:15.1%}", flush=True)


def main() -> None:
    port, kernel_seconds = free_port(), multiprocessing.RawValue("d")
    arguments = [*(sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]), "--port", str(port)]
    server = multiprocessing.Process(target=serve, args=(arguments, kernel_seconds))
    server.start()
    try:
        with closing(connect(port, server)) as client:
            report(client, kernel_seconds)
    finally:
        server.terminate()


if __name__ == "__main__":
    main()
