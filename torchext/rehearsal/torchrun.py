"""Patch: torchrun, and all that call it, start the one rank that this run stands for, with no rendezvous."""

import os
import subprocess
from typing import Any

from torchext.gpu.properties import DEVICE_COUNT
from torchext.patching import Patches
from torchext.processes import send
from torchext.rehearsal.messages import World


def install(patches: Patches, chosen: int) -> None:
    from torch.distributed.elastic.utils import macros
    from torch.distributed.launcher import api

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any) -> dict[int, Any]:
        send(world := World(config.max_nodes, config.nproc_per_node))
        rank = chosen % world.size  # a script may launch a smaller job first
        variables = world.variables(rank) | {
            "ROLE_NAME": config.role,
            "TORCHELASTIC_RUN_ID": config.run_id or "none",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
            # A graph serves any device, so a node with more than the virtual GPU has is no different.
            "LOCAL_RANK": str(rank % world.per_node % DEVICE_COUNT),
        }
        words = macros.substitute(args, variables["LOCAL_RANK"])
        if callable(entrypoint):
            os.environ.update(variables)
            return {rank: entrypoint(*words)}
        if status := subprocess.call([entrypoint, *words], env=os.environ | variables):
            raise SystemExit(status if status > 0 else 128 - status)
        return {rank: None}

    patches.wrap(api, "launch_agent", lambda _: launch_agent, needs=["config", "entrypoint", "args"])
