"""A stand-in for a ROCm node, with no virtual GPU: `rocm_torch` over the HIP of `fake_hip`.

A build machine is a node with no GPU:

    RocmNode(tmp_path, []).torchext("build", f"{PROGRAMS}:mlp", "--arch", "mi300x", "-o", pack)
    node = RocmNode(tmp_path, [MI300X] * 8)
    counts = node.start("mlp", pack=pack)        # then node.launches(), as on any FakeNode
"""

import json
import os
import sys
from pathlib import Path

import pytest

from support.fake_hip import FakeNode
from support.node import rocm_torch

PROGRAMS = Path(__file__).with_name("programs.py")
_MAIN = "import sys; del sys.path[0]; from torchext.cli.main import main; sys.exit(main())"  # not from here


class RocmNode(FakeNode):
    """Each has empty caches of its own. `first` is a directory to import from before any other."""

    def __init__(self, directory, gpus, *, first=None, **faults):
        if not rocm_torch.is_possible():
            pytest.skip("needs a CUDA build of torch")
        super().__init__(directory, gpus, strict=True, **faults)
        self.cache = self.directory / "torchext"
        path = filter(None, [first, rocm_torch.directory(), self.environ["PYTHONPATH"]])
        self.environ |= {
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "TORCHEXT_CACHE_DIR": self.cache,
            "TORCHINDUCTOR_CACHE_DIR": self.directory / "inductor",
            "TRITON_CACHE_DIR": self.directory / "triton",
        }

    def torchext(self, *arguments, **options):
        return self.run([sys.executable, "-c", _MAIN], *arguments, **options)

    def start(self, *programs, pack, env=None):
        """Runs some of `PROGRAMS` under strict, and gives what each looked up or raised."""
        strictly = {"TORCHEXT_PACKS": pack, "TORCHEXT_STRICT": 1, **(env or {})}
        return json.loads(self.run(PROGRAMS, *programs, env=strictly).stdout)
