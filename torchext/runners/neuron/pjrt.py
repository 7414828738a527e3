"""Checks a PJRT plugin through the C++ probe, in a child process that may crash or hang."""

import ctypes
import os
import resource
from collections.abc import Mapping
from pathlib import Path

from torchext.errors import BuildError, UnsupportedError
from torchext.processes import Child

_PROBE = Path(__file__).with_name("libtorchext_pjrt.so")


def api_version(plugin: Path, environ: Mapping[str, str], seconds: float = 60) -> str:
    """Loads and initialises `plugin`, and returns its PJRT API version, such as "0.81"."""
    if not _PROBE.exists():
        raise UnsupportedError(f"{_PROBE} is missing", hint="reinstall torchext, which builds it")
    try:
        with Child("loading it").start({**dict.fromkeys(os.environ), **environ}) as child:
            return child.call(_load, os.path.abspath(plugin), total=seconds)
    except BuildError as error:
        message = f"{plugin} is not a usable PJRT plugin: {error.message}"
        raise UnsupportedError(message, evidence=error.evidence) from None


def _load(plugin: str) -> str:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text = ctypes.create_string_buffer(4096)
    if ctypes.CDLL(str(_PROBE)).torchext_pjrt_probe(os.fsencode(plugin), text, ctypes.c_size_t(len(text))):
        raise BuildError(text.value.decode(errors="replace"))
    return text.value.decode(errors="replace")
