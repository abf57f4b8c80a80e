import pytest


@pytest.fixture
def client(runtime):
    return runtime
