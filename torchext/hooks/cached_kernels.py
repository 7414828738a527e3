"""A graph in Inductor's own cache brings its kernels ready-made, and they would never be recorded."""

from torchext.needs import private
from torchext.patching import Patches


def patch(patches: Patches) -> None:
    bundler = private("_inductor.triton_bundler").TritonBundler
    patches.set(bundler, "load_autotuners", staticmethod(lambda *_, **__: []))
    # So do the kernel modules that this process has already loaded.
    private("_inductor.codecache").PyCodeCache.modules_no_attr.clear()
