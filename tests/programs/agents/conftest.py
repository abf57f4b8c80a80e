import pytest

from tests.puppet import puppet_runtime


@pytest.fixture(scope="package")
def shared_puppet(tokenizer, tmp_path_factory):
    with puppet_runtime(tokenizer, tmp_path_factory.mktemp("puppet"), "<|im_start|>assistant\n") as runtime:
        yield runtime


@pytest.fixture
def puppet(shared_puppet):
    yield shared_puppet
    assert shared_puppet.stats().pages_in_use == 0
