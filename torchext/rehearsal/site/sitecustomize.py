"""First on the PYTHONPATH of a command that is being prebuilt. It also runs the one that it hides."""

import importlib
import importlib.util
import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if "_TORCHEXT_VIRTUAL" in os.environ and importlib.util.find_spec("torchext"):
    importlib.import_module("torchext.rehearsal.agent").start()
_ours = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _ours
