import pytest

from mmext.geo.cache.prefetch import prefetch_threads
from tests.support.servers import Server


@pytest.fixture(autouse=True)
def _own_job(fresh_cache):
    pass


@pytest.fixture
def no_pauses_and_no_proxy(monkeypatch):
    monkeypatch.setenv('NO_PROXY', '127.0.0.1')
    monkeypatch.setattr('mmext.geo.io.network._RETRY_PAUSES', (0, 0, 0))
    yield
    prefetch_threads().stop()


@pytest.fixture
def server(tmp_path, no_pauses_and_no_proxy):
    with Server(tmp_path) as server:
        yield server
