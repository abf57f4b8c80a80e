import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.puppet import puppet_runtime, serving_in_process
from tests.server.support import KEY


@pytest.fixture(scope="session")
def http(server_url):
    with httpx.Client(base_url=server_url, timeout=None) as client:
        yield client


@pytest.fixture(scope="session")
def sdk(server_url):
    with openai.OpenAI(base_url=f"{server_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A puppet with a published template that has reasoning and tools, behind a server with a key."""
    tokenizer, folder = (
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B"),
        tmp_path_factory.mktemp("thinker"),
    )
    with (
        puppet_runtime(tokenizer, folder, "<|im_start|>assistant\n") as runtime,
        serving_in_process(runtime, api_key=KEY) as runtime.url,
    ):
        yield runtime
