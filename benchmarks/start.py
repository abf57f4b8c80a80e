"""Times servers from their command to their first token, in turn, and reports their peak memory.

usage: python benchmarks/start.py "forkwright serve MODEL --port {port}" "llama-server -m MODEL --port {port}"

Each command's first start is reported apart: it is a cold one, unless an earlier run filled the start cache.
"""

import argparse
import json
import os
import shlex
import socket
import statistics
import subprocess
import time
import urllib.request
from contextlib import suppress
from typing import NamedTuple


class Start(NamedTuple):
    seconds: float
    megabytes: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(url: str) -> bool:
    with suppress(OSError):
        with urllib.request.urlopen(f"{url}/v1/models") as reply:
            model = json.load(reply)["data"][0]["id"]
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        urllib.request.urlopen(request).close()
        return True
    return False


def start(command: str) -> Start:
    port, began = free_port(), time.perf_counter()
    arguments = shlex.split(command.format(port=port))
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while not answers(f"http://127.0.0.1:{port}"):
            if server.poll() is not None:
                raise SystemExit(f"It ended without an answer: {command}")
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        server.terminate()
        return Start(seconds, os.wait4(server.pid, 0)[2].ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commands", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rounds = [list(map(start, arguments.commands)) for _ in range(1 + arguments.rounds)]
    for command, (first, *later) in zip(arguments.commands, zip(*rounds, strict=True), strict=True):
        median = Start(*map(statistics.median, zip(*later, strict=True)))
        print(command)
        for name, each in (("first", first), ("later", median)):
            print(f"  {name}  {each.seconds:6.2f} s  {each.megabytes:6.0f} MiB")


if __name__ == "__main__":
    main()
