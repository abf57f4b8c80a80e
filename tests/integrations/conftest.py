import os
from pathlib import Path

import pytest

from tests.serving import serving

# No client may report to its maker, or fetch anything. These are read as the clients are imported.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="session")
def model():
    """The smallest one that is trained to call tools."""
    return "ibm-granite/granite-4.0-350m"


def serve(model, *flags):
    python = Path(__file__).parents[2] / ".venv" / "bin" / "python"
    return serving(model, "--kv-cache-tokens", "8192", "--api-key", "key", *flags, python=python)


@pytest.fixture(scope="session")
def url(model):
    with serve(model) as (_, url):
        yield url


@pytest.fixture(autouse=True)
def _clients_reach_the_server(url, monkeypatch):
    """The variables that the clients read by default."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("OPENAI_API_BASE", f"{url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
