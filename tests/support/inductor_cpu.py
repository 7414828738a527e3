"""For tests that run Inductor on the CPU: its C++ kernels, compiled as cheaply as can be."""

import pytest


@pytest.fixture(autouse=True)
def shared_inductor_cache(_empty_caches, tmp_path_factory, monkeypatch):
    """One Inductor cache for the session, so that each kernel is compiled once, and no probing of the CPU."""
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    with config.patch({"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False, "compile_threads": 1}):
        yield
