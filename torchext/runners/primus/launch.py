"""The primus-cli command line for each launcher."""

import sys
from collections.abc import Iterable
from pathlib import Path

from torchext.errors import UsageError
from torchext.runners.primus.job import Job


def is_remote(job: Job) -> bool:
    return job.launcher in ("slurm", "slurm-direct")


def is_contained(job: Job) -> bool:
    return job.launcher in ("container", "slurm")


def check_launcher(job: Job) -> None:
    if job.nodes < 1:
        raise UsageError(f"a job cannot have {job.nodes} nodes")
    if job.nodes > 1 and not is_remote(job):
        raise UsageError(
            f"the job has {job.nodes} nodes, and the {job.launcher} launcher starts one",
            hint="use --launcher slurm, or --nodes 1 with NNODES, NODE_RANK and MASTER_ADDR set on each",
        )


def unused_keys(job: Job) -> list[str]:
    keys = [*([] if is_contained(job) else ["image", "volumes"]), *([] if is_remote(job) else ["slurm"])]
    return [key for key in keys if getattr(job, key)]


def volumes(job: Job, written: Iterable[Path], read_only: Iterable[Path]) -> list[str]:
    """The user's volumes, then each path at its own place, unless a mount already shows it there."""
    mounts = list(job.volumes)
    for path, mode in [*((path, "") for path in sorted(written)), *((path, ":ro") for path in read_only)]:
        if len(path.parts) > 1 and not any(_shows(mount, path, writable=not mode) for mount in mounts):
            check_path(path, ":")
            mounts.append(f"{path}:{path}{mode}")
    return mounts


def _shows(mount: str, path: Path, *, writable: bool) -> bool:
    source, destination, *options = mount.split(":")
    if Path(destination) == path:  # Docker refuses a second mount there
        return True
    protected = "ro" in ",".join(options).split(",")
    return source == destination and path.is_relative_to(destination) and not (writable and protected)


def check_path(path: Path, forbidden: str) -> None:
    for character in str(path):
        spellable = character.encode(sys.getfilesystemencoding(), "ignore")
        if character in forbidden or not character.isprintable() or not spellable:
            raise UsageError(
                f"primus-cli cannot be given a path with {character!a} in it",
                evidence=[ascii(str(path))],
                hint="rename it, or give a link to it",
            )


def command(cli: str, job: Job, env: Iterable[str], options: list[str], train: list[str]) -> list[str]:
    """`env` holds NAME=value, or a file to source. `options` are a container's."""
    words = [cli]
    if is_remote(job):
        words += ["slurm", "srun", "-N", str(job.nodes), *job.slurm, "--"]
    if is_contained(job):
        words += ["container", *(["--image", job.image] if job.image else []), *options]
    else:
        words += ["direct"]
    words += [word for item in env for word in ("--env", item)]
    # We keep the output of all nodes. Primus's own copy is one file that each node truncates.
    no_log = ["--log_file", "/dev/null"]
    return [*words, *(["--", *no_log] if is_contained(job) else [*no_log, "--"]), *train]
