"""Whether a plan's packs are there, and are for its GPUs. Only their manifests are read."""

import os

from torchext.errors import PackError
from torchext.job.misses import Reason
from torchext.runners.model import Plan, Request
from torchext.store import Pack
from torchext.store.address import PackAddress


def check_packs(plan: Plan, request: Request) -> None:
    """A fleet may have a pack for each GPU, so only a GPU that none is for draws a warning in a real run."""
    gpus = dict.fromkeys(plan.system.gpus)
    unserved, is_known = dict(gpus), bool(request.packs)
    for address in map(PackAddress.parse, request.packs):
        if address.oci or address.is_remote or os.path.isdir(address.location):  # `oci` checks the name
            is_known = False
            if gpus and address.is_remote:
                check = f"torchext verify {address.name} --arch {','.join(gpu.name for gpu in gpus)}"
                plan.notes.append(f"a plan fetches no pack; `{check}` says whether it is for this GPU")
            continue
        try:
            origin = Pack(address.location).manifest.origin
        except PackError as error:  # the job decides what follows, by `strict`
            is_known = False
            if os.path.exists(address.location):
                plan.notes.append(": ".join([error.message, *error.evidence]))
            else:
                plan.lack(f"the pack {address.name}", "check the path, or make it with: torchext build")
            continue
        # The driver tells only the target and the compute units, with which an identity starts.
        held = [each.identity.split()[:2] for each in origin.requests]
        names = ", ".join(each.name for each in origin.requests) or "no GPU"
        for gpu in gpus:
            if gpu.identity.split()[:2] in held:
                unserved.pop(gpu, None)
            else:
                plan.notes.append(
                    " ".join(f"{address.name} lacks {gpu.name}: it was built for {names}".split())
                )
    for gpu in unserved if is_known else ():
        plan.warnings.append(
            f"no pack was built for {gpu.name}, so expect it to compile; "
            f"add it with: {Reason.OTHER_GPU.cure.format(gpu=gpu.name)}"
        )
