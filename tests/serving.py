"""Real server processes, on free loopback ports."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "server" / "served_programs.py"


@contextmanager
def serving(model, *flags, python=sys.executable):
    """Yields the process and its URL."""
    command = [python, "-m", "forkwright", "serve", model, "--port", "0", "--device", "cpu", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = process.stdout.readline()
            assert announcement.startswith("Serving"), "The server did not start"
            yield process, announcement.split()[-1]
        finally:
            process.terminate()
            try:
                process.wait(10)
            finally:
                process.kill()


@pytest.fixture(scope="session")
def server_url(model_name):
    flags = ["--programs", PROGRAMS, "--kv-cache-tokens", "32768", "--drain-seconds", "0"]
    with serving(model_name, *flags) as (_, url):
        yield url


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A puppet with a published template that has reasoning and tools, behind a server with a key."""
    from transformers import AutoTokenizer

    from tests.puppet import puppet_runtime, serving_in_process
    from tests.server.support import KEY

    tokenizer, folder = (
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"),
        tmp_path_factory.mktemp("thinker"),
    )
    with (
        puppet_runtime(tokenizer, folder, "<|im_start|>assistant\n") as runtime,
        serving_in_process(runtime, api_key=KEY) as runtime.url,
    ):
        yield runtime
