"""Two rows of the table in docs/benchmarks.md: real configs through every fault."""

import pytest

from tests.support.ordeal import FAULTS, through_every_fault


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize('name', ['YOLOX', 'Deformable DETR'])
def test_through_every_fault(tmp_path, monkeypatch, name):
    """A NaN makes the assigner of each raise, the second between two collectives."""
    monkeypatch.setenv('HANG_SECONDS', '8')
    assert through_every_fault(name, tmp_path) == dict.fromkeys(FAULTS, True)
