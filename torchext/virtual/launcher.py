"""Runs a function on a virtual GPU of each profile. One child imports torch, and forks the workers."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from torchext.errors import UsageError
from torchext.processes import Child, usable_cores
from torchext.targets import Profile
from torchext.virtual import startup
from torchext.virtual.worker import Worker

_T = TypeVar("_T")
_TIMEOUT = 1800.0
_ENVIRONMENT = {
    # Whatever the virtual GPU does not answer must not reach a real one.
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TRITON_INTERPRET": None,
}


def run_on_gpus(
    profiles: Sequence[Profile],
    function: Callable[[], _T],
    *,
    label: str,
    on_message: Callable[[Profile, Any], object] = lambda *_: None,
    env: Mapping[str, str] = {},
    parallel: int | None = None,
    preload: Sequence[str] = (),
    timeout: float = _TIMEOUT,
) -> list[_T]:
    """The results, in order. `label` names the model in errors, and the first failure stops all.

    torch and the modules in `preload` are imported once, and `parallel` workers run at a time. Each has a
    thread that calls `on_message`. One that is silent for `timeout` seconds has hung, unless it is computing.
    """
    if hasattr(Worker, "current"):
        raise UsageError(
            f"the file of {Worker.current.label} starts a build when a worker imports it",
            hint='put that call under `if __name__ == "__main__":`',
        )

    def work(profile: Profile) -> _T:
        with Child(f"{label} on the virtual {profile.name}") as child:
            hear = functools.partial(on_message, profile)
            result: _T = child.fork_from(first).call(
                startup.work, Worker(profile, label), pickle.dumps(function), on_message=hear, silent=timeout
            )
            return result

    results: list[_T] = []
    while left := profiles[len(results) :]:
        names = ", ".join(profile.name for profile in left)
        threads = ThreadPoolExecutor(parallel or usable_cores())
        with Child(f"{label} on the virtual {names}").start({**_ENVIRONMENT, **env}) as first, threads:
            try:
                is_neutral = first.call(
                    startup.prepare, Worker(left[0], label), names, preload, silent=_TIMEOUT
                )
                futures = [threads.submit(work, profile) for profile in (left if is_neutral else left[:1])]
                for future in as_completed(futures):
                    future.result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
                first.kill()
        results += (future.result() for future in futures)
    return results
