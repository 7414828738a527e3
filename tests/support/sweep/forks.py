import os
import signal
from multiprocessing import Pipe

_SECONDS = 20  # of CPU. What the stand-in node reads is garbage, on which a few operators loop


def in_fork(function, *arguments):
    """None, or what went wrong. Some calls stop their process, and others change it for good."""
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            function(*arguments)
        except BaseException as error:
            theirs.send(worded(error))
        finally:
            os._exit(0)
    status = os.waitpid(pid, 0)[1]
    with ours, theirs:
        return ours.recv() if ours.poll() else f"its process ended with status {status}" if status else None


def worded(error):
    return f"{type(error).__name__}: {str(error)[:400]}"
