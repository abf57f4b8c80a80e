"""llm-comply's suites, which check responses and stream events against each API's OpenAPI document."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED_FAILURES = {
    "open-responses": {"image-input"},
    # It wants a 400 for a request without `model`, which on this route has always meant the served one.
    "openai-chat": {"chat-image-input", "chat-error-handling"},
    "anthropic": {"anth-image-input"},
}


@pytest.mark.parametrize("suite", EXPECTED_FAILURES)
def test_llm_comply(url, model, suite):
    command = [Path(sys.executable).with_name("llm-comply"), "--format", suite, "--json", "--timeout", "200"]
    arguments = ["--base-url", f"{url}/v1", "--api-key", "key", "--model", model]
    results = json.loads(subprocess.run([*command, *arguments], capture_output=True).stdout)["results"]
    failed = {each["id"]: each["errors"] for each in results if each["status"] == "failed"}
    assert failed.keys() == EXPECTED_FAILURES[suite], failed
