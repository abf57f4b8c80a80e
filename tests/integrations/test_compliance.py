"""llm-comply's suites, which check responses and stream events against each API's OpenAPI document."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.conftest import serve

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TESTS = {
    "open-responses": "image-input",
    "openai-chat": "chat-image-input",
    "anthropic": "anth-image-input",
}
EXPECTED_FAILURES = {
    "open-responses": set(),
    # It wants a 400 for a request without `model`, which on this route has always meant the served one.
    "openai-chat": {"chat-error-handling"},
    "anthropic": set(),
}


def run_suite(suite, url, model, *flags):
    command = [Path(sys.executable).with_name("llm-comply"), "--format", suite, "--json", "--timeout", "200"]
    arguments = ["--base-url", f"{url}/v1", "--api-key", "key", "--model", model, *flags]
    return json.loads(subprocess.run([*command, *arguments], capture_output=True).stdout)["results"]


@pytest.mark.parametrize("suite", EXPECTED_FAILURES)
def test_llm_comply_on_a_model_that_reads_no_images(url, model, suite):
    failed = {
        each["id"]: each["errors"] for each in run_suite(suite, url, model) if each["status"] == "failed"
    }
    assert failed.keys() == EXPECTED_FAILURES[suite] | {IMAGE_TESTS[suite]}, failed


def test_llm_comply_on_images():
    with serve(SEEING, "--max-image-side", "512") as (_, url):
        for suite, name in IMAGE_TESTS.items():
            results = {each["id"]: each for each in run_suite(suite, url, SEEING, "--filter", name)}
            assert results[name]["status"] == "passed", results[name]
