"""These cases run the kernels: on a GPU in `make gpu-check`, and interpreted in `test_interpreted.py`."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import triton.language as tl
from triton.runtime import interpreter

from tests.kernels.triton import replay
from tests.kernels.triton.support import ON_GPU


def pytest_collection_modifyitems(items):
    # A GPU makes infinities and NaNs in silence. The interpreter's numpy warns of them.
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """It spends most of its time patching `triton.language` afresh for every call. Once is enough here."""
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # It also checks every integer operation for overflow, and then drops the result unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(autouse=True)
def bfloat16_products(monkeypatch):
    """The interpreter keeps bfloat16 as integers, and would multiply those."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def widen_and_multiply(builder, left, right, *rest):
        return multiply(builder, *(builder.cast_impl(side, tl.float32) for side in (left, right)), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widen_and_multiply)


@pytest.fixture
def graphs(monkeypatch):
    if not ON_GPU:
        replay.install(monkeypatch)
