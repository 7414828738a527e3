"""Starting Python children that see the same packages as their parent."""

import signal
import sys


def python_command(entry: str, *arguments: str) -> list[str]:
    """The command that calls `entry`, a "module:function", on this process's import path.

    Unlike multiprocessing's spawn, it does not run the user's main module again.
    """
    module, function = entry.split(":")
    path = [str(item) for item in sys.path]
    code = f"import sys; sys.path[:] = {path!r}; from {module} import {function} as main; sys.exit(main())"
    return [sys.executable, "-c", code, *arguments]


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
