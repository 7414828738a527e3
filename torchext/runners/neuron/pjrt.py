"""Checks a PJRT plugin through the C++ probe, in a child process that may crash or hang."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from torchext.errors import UnsupportedError
from torchext.runners.probe import ProbeFailure, ask

_PROBE = Path(__file__).with_name("libtorchext_pjrt.so")
_SCRIPT = """
import ctypes, os, sys
text = ctypes.create_string_buffer(4096)
probe = ctypes.CDLL(sys.argv[1]).torchext_pjrt_probe
refused = probe(os.fsencode(sys.argv[2]), text, ctypes.c_size_t(len(text)))
answer({"refused": bool(refused), "text": text.value.decode(errors="replace")})
"""


def api_version(plugin: Path, environ: Mapping[str, str], seconds: float = 60) -> str:
    """Loads and initialises `plugin`, and returns its PJRT API version, such as "0.81"."""
    if not _PROBE.exists():
        raise UnsupportedError(f"{_PROBE} is missing", hint="reinstall torchext, which builds it")
    try:
        reply = ask(sys.executable, _SCRIPT, [str(_PROBE), os.path.abspath(plugin)], seconds, environ)
    except ProbeFailure as failure:
        reason, output = f"loading it {failure.message}", failure.evidence
    else:
        if not reply["refused"]:
            return str(reply["text"])
        reason, output = reply["text"], ()
    raise UnsupportedError(f"{plugin} is not a usable PJRT plugin: {reason}", evidence=output)
