import pytest


@pytest.fixture(autouse=True)
def _own_job(fresh_cache):
    pass
