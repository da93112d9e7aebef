import pytest

from mmext.monitor.probes import device
from tests.support.gpu import FakeProbe


@pytest.fixture
def probe(monkeypatch):
    fake = FakeProbe()
    monkeypatch.setattr(device, 'find_probe', lambda: fake)
    return fake


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(device, 'find_probe', lambda: None)
