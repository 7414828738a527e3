"""Plans a command on a Neuron machine."""

import argparse
import re
from dataclasses import dataclass

from torchext.errors import UsageError
from torchext.runners.command import plan_command, program_exists
from torchext.runners.model import Plan, Request, Runner
from torchext.runners.neuron.host import Host, detect_host, path_with
from torchext.runners.system import System

_FLAGS = ("--model-type=transformer", "--auto-cast=none", "--enable-fast-loading-neuron-binaries")
_ROUNDING = "NEURON_RT_STOCHASTIC_ROUNDING_EN"
_SDK = "from the AWS Neuron SDK's own package index"


@dataclass(frozen=True)
class NeuronFacts:
    host: Host
    program_exists: bool


class Neuron(Runner[NeuronFacts]):
    """Run a command on AWS Trainium or Inferentia. AMD kernels do not run there, so no pack is served."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--stochastic-rounding", action="store_true", help="round at random; this changes results"
        )

    def detect(self, request: Request, system: System) -> NeuronFacts:
        if system.named:
            raise UsageError("--arch names an AMD GPU, and Neuron has none", hint="leave it out")
        return NeuronFacts(detect_host(system), program_exists(request, system))

    def plan(self, request: Request, system: System, found: NeuronFacts) -> Plan:
        plan = plan_command(request, system, exists=found.program_exists)
        _check_host(plan, found.host)
        plan.advise("PJRT_DEVICE", "NEURON", "selects the Neuron plugin in torch-xla")
        _set_up_compiler(plan, found.host)
        if request.options["stochastic_rounding"]:
            plan.set(_ROUNDING, "1", "stochastic rounding, as you asked; it changes results")
        else:
            plan.advise(_ROUNDING, None, "stochastic rounding changes results; see --stochastic-rounding")
        if request.packs or request.strict:
            plan.warnings.append("AMD kernels do not run on Neuron, so packs and strict have no effect")
        return plan


def _check_host(plan: Plan, host: Host) -> None:
    devices = ", ".join(f"/dev/neuron{number}" for number in host.devices)
    plan.notes.append(f"{host.platform}, {'on' if host.ec2 else 'not seen to be on'} Amazon EC2")
    if devices:
        plan.notes.append(f"devices: {devices}")
    elif host.ec2:
        plan.lack("a Neuron device", "use a Trn or Inf instance, load its driver, and pass /dev/neuron* in")
    else:
        plan.lack("a Neuron device", "run this on an EC2 instance with Trainium or Inferentia")
    if host.plugin is None:
        plan.lack("the Neuron PJRT plugin", f"install libneuronxla {_SDK}, or set NEURON_LIBRARY_PATH")
    elif host.refusal:
        plan.lack(f"a working plugin: {host.refusal}", "point NEURON_LIBRARY_PATH at libneuronpjrt.so")
    else:
        reason = f"this plugin loads and initialises, with PJRT API {host.api_version}"
        plan.advise("NEURON_LIBRARY_PATH", str(host.plugin), reason)


def _set_up_compiler(plan: Plan, host: Host) -> None:
    if host.compiler is None:
        plan.lack("neuronx-cc", f"install neuronx-cc {_SDK}")
    else:
        plan.notes.append(f"compiler: {host.compiler}")
        if (path := path_with(host.compiler, plan.system)) != plan.system.environ.get("PATH"):
            plan.set("PATH", path, "the plugin looks for neuronx-cc on PATH")
    # The user's text is kept as it is: it may hold quotes that only the SDK should interpret.
    theirs = plan.system.setting("NEURON_CC_FLAGS") or ""
    named = {_flag_name(word) for word in theirs.split()}
    ours = [flag for flag in _FLAGS if _flag_name(flag) not in named]
    if "--auto-cast-type" in named:  # it asks for casts, which our flag would forbid
        ours = [flag for flag in ours if _flag_name(flag) != "--auto-cast"]
    reason = "tuned for transformers, with no implicit casts and fast loading; your flags win"
    plan.set("NEURON_CC_FLAGS", " ".join([*ours, theirs]).strip(), reason)
    if "--cache-dir" not in named:
        cache = host.cache.with_name(f"{host.cache.name}-neuron")
        plan.advise("NEURON_COMPILE_CACHE_URL", str(cache), "keeps the compiler's cache beside torchext's")


def _flag_name(word: str) -> str:
    return re.sub(r"=.*", "", word).replace("_", "-")
