"""Wait for something that another thread or process does."""

import inspect
import time

import pytest

# Long enough for a slow, busy machine, and shorter than a test's own timeout, whose report names no cause.
TIMEOUT_SECONDS = 120


def eventually(condition, timeout=TIMEOUT_SECONDS):
    """Poll until `condition()` is true, and return it. After `timeout` seconds, fail and quote it."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Still false after {timeout} seconds:\n{inspect.getsource(condition)}")
        time.sleep(0.02)
    return found


def wait_until_free(client):
    """Wait until no request holds a page of the KV cache."""
    eventually(lambda: client.stats().pages_in_use == 0)
