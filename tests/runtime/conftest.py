import pytest

from tests.runtime.fake_model import Bench


@pytest.fixture
def bench():
    """Makes engines over a fake model, and checks in the end that they hold no page."""
    made = []
    yield lambda *arguments, **options: made.append(Bench(*arguments, **options)) or made[-1]
    for one in made:
        one.finish()
        for job in one.tasks:
            one.engine.release(job.sequence)
        assert not any(pool.in_use for pool in one.engine.scheduler.cache.pools)
        one.loop.close()
