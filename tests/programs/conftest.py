import pytest

import forkwright as fw
from tests.puppet import puppet_runtime, serving_in_process


@pytest.fixture(scope="session")
def shared_remote(server_url):
    with fw.connect(server_url) as remote:
        yield remote


@pytest.fixture
def remote(shared_remote):
    yield shared_remote
    assert shared_remote.stats().pages_in_use == 0


@pytest.fixture(params=["runtime", "remote"])
def client(request):
    """The language is the same in this process and across HTTP."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared_puppet(tokenizer, tmp_path_factory):
    with puppet_runtime(tokenizer, tmp_path_factory.mktemp("puppet"), "<|im_start|>assistant\n") as runtime:
        yield runtime


@pytest.fixture
def puppet(shared_puppet):
    yield shared_puppet
    assert shared_puppet.stats().pages_in_use == 0


@pytest.fixture(scope="session")
def puppet_programs():
    """The programs that the puppet's server offers by name. A test may add to them."""
    return {}


@pytest.fixture(scope="session")
def puppet_url(shared_puppet, puppet_programs):
    """A server in this process, so that a test can make its engine fail."""
    with serving_in_process(shared_puppet, programs=puppet_programs) as url:
        yield url


@pytest.fixture(scope="session")
def remote_puppet(puppet_url):
    with fw.connect(puppet_url) as remote:
        yield remote


@pytest.fixture(params=["shared_puppet", "remote_puppet"])
def puppet_client(request, puppet):
    return request.getfixturevalue(request.param)
