"""The first token of a long conversation: cold, and after `kill -9` and a restart with `--cache-dir`.

usage: python benchmarks/restart.py MODEL [--words 5500] [other flags of `forkwright serve`]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx

WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
TURNS = 11


def conversation(words: int) -> list[dict[str, str]]:
    size = words // TURNS
    texts = (" ".join(WORDS[turn * size : (turn + 1) * size]) for turn in range(TURNS))
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def first_token(command: list[str], messages: list[dict[str, str]]) -> tuple[float, Any]:
    """Starts a server, times one request, and kills the server."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            body = {
                "messages": messages,
                "max_tokens": 1,
                "temperature": 0,
                "logprobs": True,
                "top_logprobs": 20,
            }
            began = time.perf_counter()
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status()
            return time.perf_counter() - began, reply.json()
        finally:
            server.kill()


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.entry"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--words", type=int, default=5500)
    arguments, flags = parser.parse_known_args()
    messages = conversation(arguments.words)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "forkwright", "serve", arguments.model, "--port", "0"]
        command += ["--cache-dir", folder, *flags]
        cold, expected = first_token(command, messages)
        print(f"cold: {cold:.1f} s for {expected['usage']['prompt_tokens']} tokens")
        for name in ("restarted", "with the files out of memory")[: 1 + hasattr(os, "posix_fadvise")]:
            if name != "restarted":
                drop_from_page_cache(folder)
            seconds, reply = first_token(command, messages)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            print(
                f"{name}: {seconds:.2f} s, {cold / seconds:.0f} times sooner, {cached} tokens cached",
                end=", ",
            )
            print("the same bits" if reply["choices"] == expected["choices"] else "OTHER BITS")


if __name__ == "__main__":
    main()
