"""The plain runner."""

import shutil

from torchext.errors import UsageError
from torchext.redaction import redact_line
from torchext.runners.model import Plan, Request, Runner
from torchext.runners.system import System


class Command(Runner[bool]):
    """Run any command with its Triton kernels served from packs."""

    def detect(self, request: Request, system: System) -> bool:
        return program_exists(request, system)

    def plan(self, request: Request, system: System, found: bool) -> Plan:
        plan = plan_command(request, system, exists=found)
        plan.serve(request)
        return plan


def program_exists(request: Request, system: System) -> bool:
    return bool(request.args and shutil.which(request.args[0], path=system.environ.get("PATH")))


def plan_command(request: Request, system: System, *, exists: bool) -> Plan:
    if not request.args:
        raise UsageError("there is no command to run", hint="give it after --, as in: -- python train.py")
    plan = Plan(system, list(request.args))
    if not exists:
        plan.lack(
            f"an executable {redact_line(request.args[0])!r}",
            "check the name and PATH; no shell is used, so give each argument as a word of its own",
        )
    return plan
