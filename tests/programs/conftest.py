import threading

import pytest
import uvicorn

import forkwright as fw
from forkwright.server.app import create_app
from forkwright.server.running import listen, url_of
from forkwright.server.service import Service
from tests.polling import eventually
from tests.puppet import puppet_runtime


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
    backend = shared_puppet._backend
    vocabulary = backend.context.vocabulary
    service = Service(
        backend=backend, model="puppet", vocabulary=vocabulary, max_context=8192, programs=puppet_programs
    )
    server = uvicorn.Server(uvicorn.Config(create_app(service), ws="none", log_config=None))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield url_of(listener)
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def remote_puppet(puppet_url):
    with fw.connect(puppet_url) as remote:
        yield remote


@pytest.fixture(params=["shared_puppet", "remote_puppet"])
def puppet_client(request, puppet):
    return request.getfixturevalue(request.param)
