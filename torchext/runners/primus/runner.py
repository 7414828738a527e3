"""Plans a Primus run: its experiment, its variables, and what a container must be shown."""

import argparse
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from torchext import settings
from torchext.errors import UnsupportedError, UsageError
from torchext.job import journal
from torchext.runners.model import Plan, Request, Runner
from torchext.runners.primus import launch, private
from torchext.runners.primus.document import REFERENCE
from torchext.runners.primus.experiment import Experiment, make_experiment
from torchext.runners.primus.job import LAUNCHERS, Job, read_job
from torchext.runners.primus.payload import find_payload
from torchext.runners.primus.presets import find_presets
from torchext.runners.process import journal_directory
from torchext.runners.rccl import advise_channels
from torchext.runners.system import System, describe, find_program

_TARGETS = ("gfx942", "gfx950")
_PROGRAMS = {"direct": ("torchrun",), "container": ("docker", "podman")}  # otherwise srun
# The rocm/primus image sets this to 0 for every GPU, so only a job's own value is the user's choice.
_TE_ATOMICS = "NVTE_CK_IS_V3_ATOMIC_FP32"


@dataclass(frozen=True)
class PrimusFacts:
    job: Job
    experiment: Experiment
    cli: str | None
    has_launcher: bool
    directory: Path  # the first run directory that is free
    payload: dict[str, str | Path]
    inputs: dict[Path, bool]  # whether each exists here


class Primus(Runner[PrimusFacts]):
    """Train with Primus (TorchTitan or Megatron) on top of packs."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("job", metavar="FILE", help="a short job file or a Primus experiment")
        parser.add_argument("--launcher", choices=LAUNCHERS, help="in place of the job's (default: direct)")
        parser.add_argument("--nodes", type=int, metavar="N", help="in place of the job's (default: 1)")
        virtual = parser.add_mutually_exclusive_group().add_argument
        virtual("--prebuild", metavar="PACK", help="run it on a virtual GPU of --arch, and add to this pack")
        virtual("--verify", metavar="PACK", help="run it on a virtual GPU of --arch, and gate this pack")
        parser.add_argument("--steps", type=int, metavar="N", help="where either of those stops")

    def detect(self, request: Request, system: System) -> PrimusFacts:
        if request.args:
            raise UsageError("primus takes no arguments after --", hint="put them in the job's 'overrides'")
        job = read_job(Path(os.path.abspath(request.options["job"])), system.environ)
        chosen = {key: request.options[key] for key in ("launcher", "nodes")}
        job = replace(job, **{key: value for key, value in chosen.items() if value is not None})
        if _virtual_command(request, system):  # one machine stands for all, and is inside the image already
            env = {**job.env, "NNODES": str(job.nodes), "NODE_RANK": "0"}
            job = replace(job, launcher="direct", nodes=1, env=env, image=None, volumes=(), slurm=())
        home = system.setting("PRIMUS_PATH")
        cli = find_program(os.path.join(home or "", "primus-cli"), system)
        experiment = make_experiment(job, find_presets(cli), {**system.environ, **job.env}, Path.cwd())
        programs = _PROGRAMS.get(job.launcher, ("srun",))
        return PrimusFacts(
            job,
            experiment,
            cli,
            any(shutil.which(name, path=system.environ.get("PATH")) for name in programs),
            _free_directory(experiment.root / "runs", system),
            find_payload(),
            {path: os.path.exists(path) for path in experiment.inputs},
        )

    def plan(self, request: Request, system: System, found: PrimusFacts) -> Plan:
        job, experiment = found.job, found.experiment
        launch.check_launcher(job)
        launch.check_path(found.directory, "'=:\\")  # Primus pastes the experiment's path into Python
        if launch.is_remote(job):  # a login node's GPUs say nothing about the partition's
            system = replace(system, found=())
        chosen = {name: value for name, value in system.environ.items() if name != _TE_ATOMICS}
        plan = Plan(
            replace(system, environ={**chosen, **job.env}),
            notes=list(experiment.notes),
            warnings=list(experiment.warnings),
            directory=found.directory,
            log=found.directory / "train.log",
            checkpoints=experiment.checkpoints,
            remote=launch.is_remote(job),
            signal_group=True,
        )
        if virtual := _virtual_command(request, system):
            plan.remote, plan.checkpoints = True, None
        else:
            plan.serve(request)
        _advise_gpus(plan, job)
        _carry_settings(plan, job, experiment)
        _check_machine(plan, found)
        _launch(plan, request, found, is_counted=not virtual)
        plan.command[:0] = virtual
        # The job's own variables are not for this side of a container, nor those that Primus would show.
        shown = _spelt_out(system, job)
        outside = {name: value for name, value in system.environ.items() if name not in shown}
        return replace(plan, system=replace(system, environ=outside))


def _virtual_command(request: Request, system: System) -> list[str]:
    """The words that go before Primus's own, under --prebuild and --verify."""
    built, gated, steps = (request.options[name] for name in ("prebuild", "verify", "steps"))
    if not (built or gated):
        if steps is not None:
            raise UsageError("--steps is for --prebuild and --verify", hint="put 'steps' in the job")
        return []
    if not system.gpus:
        raise UsageError("a virtual GPU needs a name", hint="add --arch; each GPU's build adds to the pack")
    pack = os.path.abspath(os.path.expanduser(built or gated))
    action = ["build", "-o", pack] if built else ["verify", pack]
    limit = [] if steps is None else ["--steps", str(steps)]
    return [sys.executable, "-m", "torchext", *action, "--arch", system.gpus[0].name, *limit, "--"]


def _free_directory(runs: Path, system: System) -> Path:
    # Nodes that are started one by one share the workspace, and must not race for a number.
    rank = system.setting("NODE_RANK") or ""
    suffix = f"-node{rank}" if rank.isdecimal() else ""
    taken = (re.fullmatch(rf"(\d+){suffix}", run.name) for run in runs.glob("*"))
    return runs / f"{max((int(match[1]) for match in taken if match), default=0) + 1:03}{suffix}"


def _advise_gpus(plan: Plan, job: Job) -> None:
    gpus = plan.system.gpus
    if others := tuple(gpu for gpu in gpus if gpu.target not in _TARGETS):
        raise UnsupportedError(
            f"Primus supports {' and '.join(_TARGETS)}, not {describe(others)}",
            hint="start the framework yourself, with: torchext run -- torchrun ...",
        )
    if job.gpus_per_node:
        plan.set("GPUS_PER_NODE", str(job.gpus_per_node), "as the job says")
    elif gpus:
        plan.advise("GPUS_PER_NODE", str(len(gpus)), "one rank for each visible GPU")
    if gpus and all(gpu.target == "gfx950" for gpu in gpus):
        plan.advise("PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32", "0", "gfx950 is faster without fp32 atomics")
    else:
        which = "gfx942" if gpus else "the GPU is not known (see --arch), and gfx942"
        plan.advise("PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32", "1", f"{which} needs fp32 atomics in attention")
        value = plan.advise(
            _TE_ATOMICS, "1", f"{which} gets infinite gradients without it; only the job's 'env' overrides it"
        )
        if value != "1":
            plan.warnings.append(f"{_TE_ATOMICS} is {value}; {which} needs 1 for finite gradients")
    if any(gpu.target == "gfx950" for gpu in gpus):
        plan.advise("RCCL_WARP_SPEED_AUTO", "0", "Primus's own setting for gfx950")
    ranks = plan.environ.get("GPUS_PER_NODE", "")
    advise_channels(plan, gpus[: int(ranks)] if ranks.isdecimal() else gpus)


def _carry_settings(plan: Plan, job: Job, experiment: Experiment) -> None:
    """Names the user's variables that Primus would drop or overwrite."""
    system = plan.system
    if cache := system.setting(settings.CACHE_DIR):
        plan.set(settings.CACHE_DIR, os.path.abspath(os.path.expanduser(cache)), "your cache")
    elif launch.is_contained(job):
        cache = os.path.join(experiment.tree["workspace"], "torchext-cache")
        plan.set(settings.CACHE_DIR, cache, "a cache inside the container would be lost with it")
    # TORCHEXT_CLANG and TORCHEXT_HIP_LIBRARY name this machine's files, and an image has its own.
    names = [settings.ARCHS, settings.CODEGEN, settings.SKIP_TRACING, settings.STRICT, settings.TUNE]
    names += [settings.FETCH_TIMEOUT]
    names += [] if launch.is_remote(job) else ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
    for name in names:
        if name not in plan.variables and (value := system.setting(name)):
            plan.set(name, value, "yours, passed in")
    visible = system.setting("CUDA_VISIBLE_DEVICES")
    if visible and not launch.is_remote(job) and "HIP_VISIBLE_DEVICES" not in plan.variables:
        plan.set("HIP_VISIBLE_DEVICES", visible, "your CUDA_VISIBLE_DEVICES, which Primus would override")


def _check_machine(plan: Plan, found: PrimusFacts) -> None:
    job, system = found.job, plan.system
    if not found.cli:
        plan.lack("primus-cli", "clone AMD-AGI/Primus and set PRIMUS_PATH to it; PyPI's primus is unrelated")
    if not found.has_launcher and not (job.launcher == "direct" and system.setting("VENV_ACTIVATE")):
        programs = " or ".join(_PROGRAMS.get(job.launcher, ("srun",)))
        plan.lack(f"{programs} on PATH", f"the {job.launcher} launcher needs it; see --launcher")
    if not system.gpus and not plan.remote:
        plan.lack("an AMD GPU", "run this on a node, or use --launcher slurm")
    absent = [path for path, exists in found.inputs.items() if not exists]
    for path in absent:
        if not any(map(path.is_relative_to, found.experiment.outputs)):
            unmounted = ", so it is mounted only if 'volumes' names it" if launch.is_contained(job) else ""
            plan.warnings.append(f"{path} does not exist on this machine{unmounted}")
    if keys := launch.unused_keys(job):
        plan.warnings.append(f"the {job.launcher} launcher does not use the job's {' and '.join(keys)}")
    image = system.setting("DOCKER_IMAGE")
    if launch.is_contained(job) and job.image and image not in (None, job.image):
        plan.warnings.append(f"DOCKER_IMAGE={image} wins over the job's image, {job.image}")


def _spelt_out(system: System, job: Job) -> dict[str, str]:
    """The secrets of the user's shell that Primus would put on Docker's command line."""
    names = filter(private.SPELT_OUT.fullmatch, system.environ if launch.is_contained(job) else ())
    return private.not_plain({name: system.environ[name] for name in names})


def _launch(plan: Plan, request: Request, found: PrimusFacts, is_counted: bool) -> None:
    job, experiment, directory = found.job, found.experiment, found.directory
    config, script, python = directory / "experiment.yaml", directory / "env.sh", directory / "python"
    counts = {journal.VARIABLE: str(journal_directory(directory))} if is_counted else {}
    variables = {**job.env, **plan.environ, **counts}
    secrets = _spelt_out(plan.system, job) | private.not_plain(variables)
    carried: dict[str, str] = {}
    tree = private.with_references(experiment.tree, plan.system.environ, carried)
    plan.write(config, text := yaml.safe_dump(tree, sort_keys=False, width=1000), "the experiment")
    # `--env PYTHONPATH=...` would replace the path that Primus sets up for itself.
    line = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(python))}\n'
    plan.write(script, private.exports(secrets) + line, "adds the directory below to the end of PYTHONPATH")
    plan.write(python, found.payload, "torchext and its dependencies, for a Python that lacks them")
    carried |= {private.carrier(name): value for name, value in secrets.items()}
    for name, value in carried.items():
        plan.set(name, value, "may be a secret, so it is on no command line and in no file")
    options = []
    if launch.is_contained(job):
        options += [word for mount in _mounts(plan, request, found) for word in ("--volume", mount)]
        referenced = {match[1] for match in REFERENCE.finditer(text)} & plan.system.environ.keys()
        lines = sorted({*carried, *(referenced - variables.keys() - secrets.keys())})
        if secrets:  # Primus's hooks, which download with HF_TOKEN, run before it reads env.sh
            early = directory / "early.sh"
            plan.write(early, f"{private.exports(secrets)}unset BASH_ENV\n", "the container's first step")
            lines.append("BASH_ENV=" + re.sub(r"([$`])", r"\\\1", str(early)))
        if lines:
            plan.write(
                listed := directory / "env.list", "\n".join([*lines, ""]), "what the container inherits"
            )
            options += ["--env-file", str(listed)]
    else:
        for name in sorted(secrets.keys() - plan.environ.keys() - counts.keys()):
            plan.set(name, secrets[name], "the job's, kept off the command line")
    env = [*(f"{name}={value}" for name, value in variables.items() if name not in secrets), str(script)]
    train = ["train", experiment.stage, "--config", str(config)]
    plan.command = launch.command(found.cli or "primus-cli", job, env, options, train)


def _mounts(plan: Plan, request: Request, found: PrimusFacts) -> list[str]:
    outputs = list(dict.fromkeys([*found.experiment.outputs, Path(plan.environ[settings.CACHE_DIR])]))
    # Data is writable because Megatron and Hugging Face keep indexes beside it.
    data = [path for path, exists in found.inputs.items() if exists]
    mounts = launch.volumes(found.job, [*outputs, *data], request.local_packs)
    for path in outputs:
        if f"{path}:{path}" in mounts and path != found.experiment.root:
            plan.write(path, {}, "a directory to mount, if it is absent: Podman does not make one")
    return mounts
