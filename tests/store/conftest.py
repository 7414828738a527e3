import pytest

from torchext import settings
from torchext.store import Cache


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Where a cache's overflow goes."""
    path = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(path))
    return path


@pytest.fixture
def cache(temporary):
    return Cache(settings.cache_dir())
