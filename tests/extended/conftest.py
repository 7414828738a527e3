"""Tests that CI cannot afford, or whose packages it lacks. scripts/extended runs them."""

import pytest


@pytest.fixture(autouse=True)
def _own_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
