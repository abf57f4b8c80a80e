import httpx
import openai
import pytest


@pytest.fixture(scope="session")
def http(server_url):
    with httpx.Client(base_url=server_url, timeout=None) as client:
        yield client


@pytest.fixture(scope="session")
def sdk(server_url):
    with openai.OpenAI(base_url=f"{server_url}/v1", api_key="unused", max_retries=0) as client:
        yield client
