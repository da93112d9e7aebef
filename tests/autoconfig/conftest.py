import pytest


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch, fresh_cache):
    monkeypatch.chdir(tmp_path)
