import gc
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import HealthCheck, settings

import forkwright as fw

pytest_plugins = ["tests.browser", "tests.serving"]

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Tests run side by side, and torch's threads would spin while they wait for each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests and the commands that they start share a start cache, apart from the user's. `make warm` fills it.
START_CACHE = Path(__file__).parents[1] / ".start_cache"
os.environ |= {"FORKWRIGHT_START_CACHE": str(START_CACHE), "FORKWRIGHT_START_CACHE_GB": "2"}
# A shell's background job ignores Ctrl-C, and so would the commands that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Workers take whole files in order. If one of these came last, the other worker would sit idle meanwhile.
LONGEST_FILES = {"test_interpreted.py", "test_docs.py"}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning, over and over, the modules that collection imports."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    # Triton's bindings would report every frozen object as a leak at exit.
    gc.unfreeze()


def pytest_sessionfinish(session):
    """Of the start cache, only kernels and large models are of use to the next run."""
    if not hasattr(session.config, "workerinput"):
        for entry in START_CACHE.glob("*.entry"):
            if not entry.name.startswith("kernel-") and entry.stat().st_size < 50e6:
                entry.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def model_name():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def shared_runtime(model_name):
    with fw.Runtime(model_name, device="cpu", kv_cache_tokens=32768) as runtime:
        yield runtime


@pytest.fixture
def runtime(shared_runtime):
    """Every test that uses it also checks that no page is left held, however its programs ended."""
    yield shared_runtime
    assert shared_runtime.stats().pages_in_use == 0


@pytest.fixture(scope="session")
def tokenizer(model_name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_name)


@pytest.fixture(scope="session")
def oracle_model(model_name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")


@pytest.fixture(scope="session")
def oracle(oracle_model):
    """From token ids to transformers' log-probabilities, in fp32, at every position."""
    import torch

    @torch.inference_mode()
    def logprobs(ids):
        return oracle_model(torch.tensor([ids])).logits[0].log_softmax(-1)

    return logprobs


@pytest.fixture(scope="session")
def prose(tokenizer):
    """English text of about a given number of tokens."""
    ids = tokenizer.encode(
        " ".join(topics["execmodel"].split() + topics["naming"].split() + topics["class"].split())
    )
    return lambda length, start=0: tokenizer.decode(ids[start : start + length])
