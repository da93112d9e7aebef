import pytest

from tests.support.forked import forking_python


@pytest.fixture
def forks():
    """Variables under which the scripts in tools/ start their Python from the fork server."""
    with forking_python() as program:
        yield dict(PYTHON=program)
