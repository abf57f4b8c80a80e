import pytest

import forkwright as fw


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
