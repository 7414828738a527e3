"""Turns off the usual ways in which a training script reaches beyond its machine."""

import functools
import shlex
import sys
from pathlib import Path
from typing import Any

from torchext._imports import when_imported
from torchext.patching import Patches

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "TRACKIO_SPACE_ID": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # its writes pass by libc
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "DO_NOT_TRACK": "1",
}
# They would start the command somewhere that has neither the virtual GPU nor the layer.
ELSEWHERE = (
    *("srun", "sbatch", "salloc", "mpirun", "mpiexec", "flux", "qsub", "bsub", "ssh", "pdsh"),
    *("docker", "podman", "apptainer", "singularity", "enroot", "kubectl"),
)
ADVICE = "in the nodes' image, build the command that each rank runs, with --nnodes and --nproc-per-node"
_HUB_WRITES = ("create_", "upload_", "delete_", "update_", "move_", "merge_", "preupload_", "super_squash_")


def variables(directory: Path) -> dict[str, str]:
    return {**_VARIABLES, "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db"}


def refuse_launchers(directory: Path) -> None:
    """Fills a directory for the front of PATH."""
    directory.mkdir()
    for name in ELSEWHERE:
        message = shlex.quote(f"torchext: {name} would leave this machine's virtual GPU; {ADVICE}")
        (directory / name).write_text(f"#!/bin/sh\necho {message} >&2\nexit 1\n")
        (directory / name).chmod(0o755)


def turn_off(patches: Patches) -> None:
    """In each Python process: the Hub can be read and not written, and W&B is off whatever its arguments."""
    when_imported(
        "huggingface_hub.hf_api", lambda: _close_hub(patches, sys.modules["huggingface_hub.hf_api"])
    )
    when_imported("wandb", lambda: patches.wrap(sys.modules["wandb"], "init", _disabled))


def _disabled(init: Any) -> Any:
    return functools.wraps(init)(lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"}))


def _close_hub(patches: Patches, hub: Any) -> None:
    def refusal(name: str) -> Any:
        def answer(api: Any, repo_id: str = "virtual/virtual", *args: Any, **kwargs: Any) -> Any:
            print(f"torchext: the Hub's {name} is skipped", file=sys.stderr)
            url = f"{api.endpoint}/{repo_id}"
            if name == "create_repo":
                return hub.RepoUrl(url, endpoint=api.endpoint)
            commit = hub.CommitInfo(
                commit_url=f"{url}/commit/0", commit_message="", commit_description="", oid="0"
            )
            return api.run_as_future(lambda: commit) if kwargs.get("run_as_future") else commit

        return answer

    package = sys.modules["huggingface_hub"]
    for name in [name for name in vars(hub.HfApi) if name.startswith(_HUB_WRITES)]:
        patches.set(hub.HfApi, name, refusal(name))
        for module in (hub, package):  # they have each method of one instance, under its own name
            if name in vars(module):
                patches.set(module, name, getattr(hub.api, name))
