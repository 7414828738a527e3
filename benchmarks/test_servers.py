"""scripts/servers benchmarks/test_servers.py"""

from importlib.util import find_spec

import pytest

from support.fake_hip import MI300X
from support.servers import machine, serving


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_vllm_until_ready(race, results, tmp_path):
    from support.servers import models

    arguments = [models.save("llama", tmp_path / "model", weights=True), "--kv-cache-memory-bytes", 10**8]
    pack, warm = tmp_path / "model.pack", machine(tmp_path, [MI300X])
    machine(tmp_path, []).torchext(
        "build", "--arch", "mi300x", "-o", pack, "--", "vllm", "serve", *arguments, timeout=3600
    )

    def start(runner=None, node=None):
        with serving(node or machine(tmp_path, [MI300X]), runner, arguments) as server:
            pass
        assert server.seconds, server.log
        return {"seconds": server.seconds}

    cold = start(node=warm)
    samples = race(
        {
            "from a pack": lambda: start(["--pack", pack, "--strict"]),
            "its own warm caches": lambda: start(node=warm),
        }
    )
    results.compare("vLLM until it is ready", "its own warm caches", *samples.values(), 1.1)
    results.note("vLLM", Start="cold", Seconds=cold["seconds"])
