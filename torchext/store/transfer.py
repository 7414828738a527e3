"""Moves one file to or from a URL, in a child process.

A child can be stopped at a deadline whatever its library is waiting for, and it keeps fsspec's event
loop and a cloud SDK out of the user's process, which may fork later.
"""

from __future__ import annotations

import errno
import json
import os
import selectors
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchext.errors import PackError, UnsupportedError
from torchext.processes import describe_exit, python_command
from torchext.progress import Progress
from torchext.store.locks import Patience
from torchext.store.sources import Source


def download(
    source: Source, file: Path, known: str | None, patience: Patience, progress: Progress | None = None
) -> tuple[bool, str | None]:
    """Fetch unless the remote's version is `known`. Returns whether it did, and that version.

    Raises OSError if the disk is full.
    """
    reply = _run("fetch", source, {"file": str(file), "known": known}, patience, progress)
    return reply["fetched"], reply["version"]


def upload(file: Path, source: Source, patience: Patience, progress: Progress | None = None) -> None:
    _run("push to", source, {"file": str(file)}, patience, progress)


def _run(
    action: str, source: Source, request: dict[str, Any], patience: Patience, progress: Progress | None
) -> dict[str, Any]:
    # On stdin, because every user of the machine can read a command line.
    request = {**request, "upload": action != "fetch", "url": source.location, "seconds": patience.total}
    failure = f"cannot {action} {source.name}"
    try:
        reply = _converse(request, patience, progress or Progress())
    except OSError as error:
        raise PackError(failure, evidence=[str(error)]) from None
    if "error" not in reply:
        return reply
    if reply["errno"] in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(reply["errno"], os.strerror(reply["errno"]))
    evidence = [source.scrub(reply["error"])]
    if reply["unsupported"]:
        hint = "HTTP needs `pip install aiohttp`, and S3 `pip install s3fs`; fsspec's manual lists the others"
        raise UnsupportedError(failure, evidence=evidence, hint=hint)
    raise PackError(failure, evidence=evidence)


def _converse(request: dict[str, Any], patience: Patience, progress: Progress) -> dict[str, Any]:
    with subprocess.Popen(
        python_command("torchext.store.transfer_child:main"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # libraries log URLs whole
    ) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(request).encode())
            child.stdin.close()
            for message in _messages(child.stdout.fileno(), patience):
                if "done" not in message:
                    return message
                progress.update("bytes", message["done"], message["total"])
        finally:
            child.kill()
    raise ChildProcessError(f"the transfer's process {describe_exit(child.returncode)}")


def _messages(fd: int, patience: Patience) -> Iterator[dict[str, Any]]:
    deadline, pending = time.monotonic() + patience.total, b""
    with selectors.DefaultSelector() as selector:
        selector.register(fd, selectors.EVENT_READ)
        while True:
            left = deadline - time.monotonic()
            if left <= 0 or not selector.select(min(left, patience.silent)):
                if left <= patience.silent:
                    raise TimeoutError(f"it did not finish in {patience.total:g} s")
                raise TimeoutError(f"nothing moved for {patience.silent:g} s")
            if not (received := os.read(fd, 1 << 16)):
                return
            *lines, pending = (pending + received).split(b"\n")
            # Anything else is a start-up banner of the site's.
            yield from (json.loads(line) for line in lines if line.startswith(b'{"'))
