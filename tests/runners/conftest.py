import os

import pytest


@pytest.fixture(autouse=True)
def _own_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def restored_environ():
    """For code that sets variables itself."""
    saved = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(saved)
