"""Each hint is followed, and its fault goes. A new hint fails the last test until it has a row here.

A row has some of the hint's words, the steps that meet the fault, and the steps that follow the hint.
A step is a function, a torchext command, an `export`, or a line for the shell. HINT runs the command that
the hint spells.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import types
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest

import torchext
from support import kernels, stores, tools, wheelhouse
from support.hints import hints
from support.launching import node, write_program
from torchext import runners, settings
from torchext.building import tracing
from torchext.building.sources import contribution_of
from torchext.cli.main import main
from torchext.compiler.toolchain import find_tool
from torchext.errors import Explained, TorchextError
from torchext.gpu.state import Peer
from torchext.rehearsal.cluster import Cluster
from torchext.rehearsal.command import Command
from torchext.store import Cache, write_pack
from torchext.store.entry import RECIPES
from torchext.store.provenance import MODEL, Contribution
from torchext.targets import PROFILES, parse_archs, write_profile
from torchext.targets.installed import local_software
from torchext.workloads import SourceOptions, parse_source


class Started(BaseException):
    """All was accepted, and a virtual GPU would now take seconds to start."""


def stop(*_, **__):
    raise Started


def take(steps, hint=""):
    for step in steps if isinstance(steps, tuple) else [steps]:
        if step == HINT:
            step = re.search(r"(torchext|llvm-dis) [^;`]*", hint)[0]
        if callable(step):
            step()
        elif step.startswith("export "):
            os.environ.update(word.split("=", 1) for word in shlex.split(step)[1:])
        elif step.startswith("torchext "):
            command, *words = shlex.split(step)[1:]
            with redirect_stdout(printed := StringIO()), suppress(SystemExit):
                if main([command, "--json", *words]):
                    if command == "wheel" and "error" not in json.loads(printed.getvalue()):
                        continue  # it has looked, and no wheel fits
                    error = json.loads(printed.getvalue())["error"]
                    raise TorchextError(error["message"], evidence=error["evidence"], hint=error["hint"])
        else:
            subprocess.run(step, shell=True, check=True)


def file(name, text):
    return lambda: Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def pack(name, **options):
    return partial(stores.make_pack, name, **options)


def recipe(cache="recorded", **options):
    """As `torchext run` leaves one."""
    made = kernels.record(kernels.source(), "gfx90a", options)
    Cache(Path(cache)).put(RECIPES, made.key, made.to_bytes())


def recorded(*flags):
    source = Contribution(MODEL, "m.py:make", flags, profile=PROFILES["mi300x"].identity)
    write_pack("b.pack", [], software=local_software(), profiles=["mi300x"], contributions=[source])


def job(text, gpu="mi300x", **options):
    def plan():
        file("job.yaml", text)()
        return runners.plan("primus", job="job.yaml", system=node(gpu, USER="me"), **options)

    return plan


def having(what, plan):
    """The plan's machine has `what`, whatever else it lacks."""

    def check():
        for lack in (each for each in plan().lacking if what in each.what):
            raise TorchextError(lack.what, hint=lack.hint)

    return check


def planned(runner, *args, gpu="mi300x", **options):
    return lambda: runners.plan(runner, args, system=node(gpu, **os.environ), **options)


def program(name, text=""):
    return lambda: write_program(Path("bin", name).absolute(), text)


def model(source, **options):
    """Loads it, as a build's own process would."""
    module, name = ("huggingface", "load_hub_model") if "hf:" in source else ("factory", "load_factory")

    def load():
        loader = import_module(f"torchext.workloads.{module}")
        place = stop if module == "factory" else mock.Mock()
        with mock.patch.multiple(loader, create=True, place_model=place, example_inputs=stop):
            getattr(loader, name)(parse_source(source, SourceOptions.parse(**options)))

    return load


def compiled(fn=kernels.scale, signature="*fp32,i32"):
    return partial(torchext.compile_kernel, fn, signature=signature, constexprs={"BLOCK": 64}, archs="gfx942")


def without(package):
    return lambda: sys.modules.update({package: None})


def with_(package):
    return lambda: sys.modules.pop(package)


def environment(name="venv", **options):
    return lambda: wheelhouse.make_environment(Path(name).absolute(), **options)


def served(status):
    """An index that answers so."""

    def ask():
        with wheelhouse.serve({"/flash-attn/": status}) as (url, _):
            take(f"{WHEEL} --index {url}")

    return ask


def neuron(**found):
    from torchext.runners.neuron.host import Host
    from torchext.runners.neuron.runner import Neuron, NeuronFacts

    host = replace(Host("Linux", True, (0,), "/neuronx-cc", Path("/p.so"), "0.54", None, Path("c")), **found)
    request = runners.Request(("true",), options={"stochastic_rounding": False})
    return lambda: Neuron().plan(request, node(), NeuronFacts(host, program_exists=True))


def doctor(*gpus):
    def write():
        from support import fake_hip

        machine = fake_hip.FakeNode(Path.cwd(), [getattr(fake_hip, gpu) for gpu in gpus])
        code = "from torchext.cli import doctor, main; doctor.find_lacking = dict; exit(main.main())"
        command = [sys.executable, "-c", code, "doctor", "--json", "--write-profile", "node.json"]
        if error := json.loads(machine.run(command, check=False).stdout).get("error"):
            raise TorchextError(error["message"], hint=error["hint"])

    return write


def profile(**software):
    return lambda: write_profile(
        replace(PROFILES["mi300x"], software=replace(local_software(), **software)), "node.json"
    )


def tmpdir(name):
    return lambda: (os.mkdir(name), setattr(tempfile, "tempdir", os.path.abspath(name)))


def really(script, flags=""):
    """Builds a script for the shell. One that ends well has compiled nothing."""

    def build():
        with mock.patch("torchext.building.prebuild.trace", tracing.trace):
            try:
                take(f"{BUILD} --log log {flags} -- sh -c {shlex.quote(script)}")
            except TorchextError as error:
                if "compiled nothing" not in error.message:
                    raise

    return build


def asked(target="gfx942", strict=True, packs="b.pack", **options):
    """A node asks for the kernel of `recipe`."""

    def ask():
        os.environ[settings.CACHE_DIR] = os.path.abspath("node")
        with torchext.enable(packs, strict=strict):
            kernels.compile_for(target, **options)

    return ask


def like(*words, **options):
    """A pack that records this command."""
    source = replace(contribution_of(Command.parse(words), **options), profile=PROFILES["mi300x"].identity)
    return lambda: write_pack(
        "b.pack", [], software=local_software(), profiles=["mi300x"], contributions=[source]
    )


def ranks(**options):
    def want():
        cluster = Cluster(PROFILES["mi300x"], Command.parse(["true"], nnodes=64, **options), is_gate=False)
        for rank in range(512):
            cluster.hear(None, None, Peer(rank))

    return want


def bitcode():
    if not (assembler := find_tool("llvm-as")):
        pytest.skip("needs llvm-as")
    os.environ["PATH"] = f"{Path(assembler).resolve().parent}:{os.environ['PATH']}"
    take("llvm-as k.ll && rm k.ll")


def of(module, name, *args):
    return lambda: getattr(import_module(f"torchext.{module}"), name)(*args)


HINT = "HINT"
BUILD, RUN = "torchext build --arch mi300x", "torchext run --no-log"
PLAN = "torchext run --dry-run"
WHEEL = "torchext wheel flash-attn --python venv"
KERNEL = recipe, f"{BUILD} recorded -o b.pack"
JOB = "name: demo\nframework: torchtitan\nmodel: llama3.1_8B\n"
TRIAL = JOB + "mock_data: true\n"
EXPERIMENT = (
    "work_group: a\nuser_name: b\nexp_name: c\nworkspace: out\nmodules:\n  pre_trainer:\n"
    "    framework: torchtitan\n    config: pre_trainer.yaml\n    model: llama3.1_8B.yaml\n"
)
IR = """target triple = "amdgcn-amd-amdhsa"
define amdgpu_kernel void @fill(ptr addrspace(1) %out) #0 {
  store float 2.0, ptr addrspace(1) %out
  ret void
}
attributes #0 = { "amdgpu-flat-work-group-size"="1,128" }
"""
FACTORIES = """
import torch
def make(): return torch.nn.Linear(2, 2), torch.ones(2)
def bare(): return torch.nn.Linear(2, 2)
"""
BERT = {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1}


def beside_ir(**values):
    return file("k.json", json.dumps({"name": "fill", "shared": 0, **values})), f"{BUILD} k.ll"


def hub(**config):
    return file("config.json", json.dumps(BERT | config))


FOLLOWED = [
    # The command line
    ("did you mean", "torchext build m.py:make --arch mi3000x", f"{BUILD} m.py:make"),
    ("torchext \0", "torchext bulid", lambda: take("torchext build --help")),
    ("\0 --help", "torchext inspect", "torchext inspect a.pack"),
    ("torchext build --help", "torchext build", (HINT, f"{BUILD} m.py:make")),
    ("a SOURCE is", f"{BUILD} absent", f"{BUILD} m.py:make"),
    ("write a pack, such as", f"{BUILD} m.py:make -o k.hipfb", f"{BUILD} m.py:make -o model.pack"),
    ("build each into the same pack", f"{BUILD} m.py:make -- true", f"{BUILD} -- true"),
    ("give one after --", f"{BUILD} m.py:make --steps 2", f"{BUILD} --steps 2 -- true"),
    (
        "torchext verify PACK SOURCE",
        "torchext verify a.pack --train",
        "torchext verify a.pack m.py:make --train",
    ),
    (
        "give a number and a unit",
        "torchext cache prune --max-size 10",
        "torchext cache prune --max-size 1.5G",
    ),
    ("--max-size 20G --save", "torchext cache prune --save", HINT),
    (
        "or use --extract",
        (lambda: os.environ.update(PATH="", TORCHEXT_CLANG="/absent"), "torchext inspect a.pack --asm"),
        "torchext inspect a.pack --extract out",
    ),
    ("run this on a node; in a container", doctor(), doctor("MI300X")),
    ("choose a GPU for each file", doctor("MI250", "MI300X"), doctor("MI250")),
    (
        "name them with --arch",
        (pack("b.pack", profiles=()), "torchext verify b.pack m.py:make"),
        "torchext verify b.pack m.py:make --arch mi300x",
    ),
    ("to change one, type it", f"{BUILD} --like a.pack --train", f"{BUILD} m.py:make --train"),
    ("give the source itself", f"{BUILD} --like a.pack", f"{BUILD} m.py:make"),
    # GPUs and variables
    (
        "name some, such as",
        "torchext build m.py:make --arch ,",
        "torchext build m.py:make --arch mi250,mi300x",
    ),
    (
        "for another AMD GPU",
        "torchext build m.py:make --arch gfx1103",
        (doctor("MI300X"), partial(parse_archs, "node.json")),
    ),
    (
        "write one on a node",
        ("echo { > node.json", partial(parse_archs, "node.json")),
        ("rm node.json", doctor("MI300X"), partial(parse_archs, "node.json")),
    ),
    ("ask for \0 alone", partial(parse_archs, "gfx1100:xnack+"), partial(parse_archs, "gfx1100")),
    ("name sramecc and xnack", partial(parse_archs, "gfx942:xnack"), partial(parse_archs, "gfx942:xnack-")),
    ("give names, such as", partial(parse_archs, 942), partial(parse_archs, ["mi250", "gfx942"])),
    (
        "build inside the nodes' container image",
        (profile(torch="1.0"), "torchext build m.py:make --arch node.json"),
        (profile(), "torchext build m.py:make --arch node.json"),
    ),
    ("set it to 1 or 0", partial(settings.parse_flag, "X", "2"), partial(settings.parse_flag, "X", "1")),
    (
        "set it to a number of seconds",
        ("export TORCHEXT_FETCH_TIMEOUT=1h", settings.fetch_timeout),
        ("export TORCHEXT_FETCH_TIMEOUT=3600", settings.fetch_timeout),
    ),
    (
        "write the comma as %2C",
        partial(settings.join_packs, ["s3://a/b,c"]),
        partial(settings.join_packs, ["s3://a/b%2Cc"]),
    ),
    (
        "rename it, or give a link to it",
        ("cp a.pack a,b", f"{RUN} --pack a,b -- true"),
        ("ln -s a,b link", f"{RUN} --pack link -- true"),
    ),
    ("choose one of", f"{BUILD} k.ll --codegen gcc", f"{BUILD} k.ll --codegen triton"),
    (
        "or use --codegen triton",
        ("export TORCHEXT_CLANG=/absent", f"{BUILD} k.ll --codegen clang"),
        f"{BUILD} k.ll --codegen triton",
    ),
    (
        "pip install ray",
        (without("ray"), of("building.ray_pool", "RayPool", "auto", 1)),
        (lambda: sys.modules.update(ray=mock.Mock()), of("building.ray_pool", "RayPool", "auto", 1)),
    ),
    # Commands
    ("give it after --", f"{BUILD} --", f"{BUILD} -- true"),
    ("write them as 3,8-15", f"{BUILD} --ranks first -- true", f"{BUILD} --ranks 3,8-15 -- true"),
    ("no shell is used", f"{BUILD} -- 'echo a'", f"{BUILD} -- echo a"),
    (
        "with --nnodes and --nproc-per-node",
        f"{BUILD} -- srun true",
        f"{BUILD} --nnodes 2 --nproc-per-node 8 -- true",
    ),
    (
        "give HOST, HOST:PORT",
        f"{BUILD} --allow-host s3://bucket -- true",
        f"{BUILD} --allow-host 127.0.0.1:1 -- true",
    ),
    ("set TMPDIR to a plainer path", (tmpdir("a b"), really("true")), (tmpdir("ab"), really("true"))),
    (
        "can write only under $TMPDIR",
        really("env -i /bin/sh -c 'echo > made'"),
        really('env -i /bin/sh -c "echo > $TMPDIR/made"'),
    ),
    ("or pass --ranks all", ranks(), ranks(ranks="all")),
    (
        "type the source in place of --like",
        (like("env", "--prompt", "a cat"), f"{BUILD} --like b.pack"),
        ("rm b.pack", like("env", "--prompt", "a cat", record_command=True), f"{BUILD} --like b.pack"),
    ),
    (
        "type it in place of --like",
        (lambda: recorded("--option=post_grad_custom_post_pass=<function>"), f"{BUILD} --like b.pack"),
        f"{BUILD} m.py:make",
    ),
    # Misses
    (
        "for a recording, leave out --like",
        (*KERNEL, asked("gfx950")),
        ("torchext build b.pack --arch mi355x -o b.pack", asked("gfx950")),
    ),
    (
        "build with the options and variables",
        (*KERNEL, asked(num_warps=8)),
        (partial(recipe, num_warps=8), KERNEL[1], asked(num_warps=8)),
    ),
    ("run without strict", (*KERNEL, "export TRITON_ALWAYS_COMPILE=1", asked()), asked(strict=False)),
    (
        "a cache mends itself without strict",
        (asked(strict=False, packs=[]), "truncate -s 9 node/v1/kernels/*/*", asked(packs=[])),
        (asked(strict=False, packs=[]), asked(packs=[])),
    ),
    # Models
    (
        "list the sizes",
        f"{BUILD} hf:a --dynamic none --seq-len 1..4",
        f"{BUILD} hf:a --dynamic none --seq-len 1,2,3,4",
    ),
    ("add --train", f"{BUILD} m.py:make --optimizer SGD", f"{BUILD} m.py:make --optimizer SGD --train"),
    ("build them one by one", f"{BUILD} hf:a --train --inference-mode", f"{BUILD} hf:a --train"),
    ("raise --decode", f"{BUILD} hf:a --decode 64", f"{BUILD} hf:a --decode 256"),
    (
        "write it as 'AdamW",
        f"{BUILD} hf:a --train --optimizer 'AdamW 1'",
        f"{BUILD} hf:a --train --optimizer 'AdamW(lr=3e-4, weight_decay=0.1)'",
    ),
    ("choose from", f"{BUILD} hf:a --dtype q", f"{BUILD} hf:a --dtype float16"),
    ("a range is 1..512", f"{BUILD} hf:a --seq-len 1-512", f"{BUILD} hf:a --seq-len 1..512"),
    ("a model is file.py:factory", f"{BUILD} absent.py:make", f"{BUILD} m.py:make"),
    ("name the factory", f"{BUILD} m.py", f"{BUILD} m.py:make"),
    ("a factory returns its own inputs", f"{BUILD} m.py:make --batch-size 2", f"{BUILD} m.py:make"),
    ("give a hub name", f"{BUILD} hf:", f"{BUILD} hf:distilbert/distilgpt2"),
    (
        "pip install transformers",
        (without("transformers"), f"{BUILD} hf:a"),
        (with_("transformers"), f"{BUILD} hf:a"),
    ),
    (
        "give a function defined at the top level",
        partial(parse_source, lambda: 0),
        partial(parse_source, tools.document),
    ),
    ("return (model, example_inputs)", model("m.py:bare"), model("m.py:make")),
    ("give a path, as in model.py:make", model("absent:make"), model("m.py:make")),
    (
        "choose another with --model-class",
        (hub(), model("hf:.", decode=256, model_class="BertModel")),
        model("hf:.", decode=256, model_class="BertLMHeadModel"),
    ),
    (
        "choose another class with",
        (hub(), model("hf:.", model_class="AutoModelForCTC")),
        model("hf:.", model_class="AutoModel"),
    ),
    (
        "then pass --trust-remote-code",
        (
            file("own.py", "from transformers import BertConfig\nclass Own(BertConfig): model_type = 'own'"),
            hub(model_type="own", architectures=["BertModel"], auto_map={"AutoConfig": "own.Own"}),
            model("hf:."),
        ),
        model("hf:.", trust_remote_code=True),
    ),
    (
        "write a factory for it",
        lambda: of("workloads.hf_inputs", "_spectrum", types.SimpleNamespace(config=None), 1, 1)(),
        model("m.py:make"),
    ),
    # Kernels
    (
        "give the function under the autotuner",
        compiled(kernels.triton.heuristics({})(kernels.scale)),
        compiled(),
    ),
    ("types look like", compiled(signature="*float,i32"), compiled(signature="*fp32:16:2g,i32")),
    (
        "build from the kernel's Python",
        "torchext build k.ll --wave-size 64 --arch gfx1100",
        partial(compiled(), archs="gfx1100"),
    ),
    ("llvm-dis \0", (bitcode, f"{BUILD} k.bc"), (HINT, f"{BUILD} k.ll")),
    (
        "save it as UTF-8 text",
        (file("k.ll", IR.encode("utf-16")), f"{BUILD} k.ll"),
        (file("k.ll", IR), f"{BUILD} k.ll"),
    ),
    ("a whole number of bytes", beside_ir(shared="1k"), beside_ir(shared=1024)),
    ("true or false", beside_ir(enable_fp_fusion="yes"), beside_ir(enable_fp_fusion=True)),
    (
        "use printable characters",
        of("bundle.writer", "write_host_entry", [["a\tb"]]),
        of("bundle.writer", "write_host_entry", [["ab"]]),
    ),
    (
        "give a torch.cuda.Stream",
        of("loader.fat_kernel", "_stream_handle", "0"),
        of("loader.fat_kernel", "_stream_handle", 0),
    ),
    # Packs
    ("record a workload with", ("mkdir recorded", f"{BUILD} recorded"), (recipe, f"{BUILD} recorded")),
    (
        "record the workload into a new cache",
        (recipe, "truncate -s 9 recorded/v1/recipes/*/*", f"{BUILD} recorded"),
        (partial(recipe, "new"), f"{BUILD} new"),
    ),
    (
        "run this in the image that built the pack",
        f"{BUILD} a.pack",
        (recipe, f"{BUILD} recorded -o here.pack", f"{BUILD} here.pack"),
    ),
    (
        "torchext build \0 -o model.pack",
        (recipe, "export TORCHEXT_ARCHS=mi300x", "torchext verify recorded"),
        (HINT, "torchext verify model.pack"),
    ),
    (
        "torchext build \0 --arch \0 -o \0",
        (recipe, f"{BUILD} recorded -o b.pack", "torchext pack thin b.pack --arch mi250 -o c.pack"),
        (HINT, "torchext pack thin b.pack --arch mi250 -o c.pack"),
    ),
    ("name a pack's file, or a directory", "torchext inspect .", "torchext inspect a.pack"),
    (
        "name the pack's file",
        "torchext pack merge a.pack -o out/",
        "torchext pack merge a.pack -o out/model.pack",
    ),
    (
        "remove it, or choose another output",
        "torchext pack merge a.pack -o m.py",
        ("rm m.py", "torchext pack merge a.pack -o m.py"),
    ),
    (
        "keep a pack for each",
        (
            pack("b.pack", software=replace(stores.BUILDS, torch="2.0")),
            "torchext pack merge a.pack -o b.pack",
        ),
        (
            "export TORCHEXT_PACKS=a.pack,b.pack",
            f"{RUN} -- true",
            "rm b.pack",
            "torchext pack merge a.pack -o b.pack",
        ),
    ),
    (
        "copy or build the pack again",
        ("head -c 999 a.pack > b.pack", "torchext verify b.pack"),
        ("cp a.pack b.pack", "torchext verify b.pack"),
    ),
    (
        "or build the pack with this release",
        ("sed -E 's/(torchext[ a-z-]*pack[ a-z]*)1/\\19/' a.pack > b.pack", "torchext inspect b.pack"),
        ("rm b.pack", pack("b.pack"), "torchext inspect b.pack"),
    ),
    (
        "give what `sha256sum`",
        "torchext verify a.pack#sha256=abc",
        lambda: take(f"torchext verify a.pack#sha256={sha256sum()}"),
    ),
    (
        "pin the new digest",
        f"torchext verify a.pack#sha256={'0' * 64}",
        lambda: take(f"torchext verify a.pack#sha256={sha256sum()}"),
    ),
    (
        "write oci://REGISTRY",
        lambda: address("oci://127.0.0.1:1/Job").oci,
        lambda: address("oci://127.0.0.1:1/job:v1").oci,
    ),
    (
        "`torchext pack pull` and `push` move packs",
        "torchext pack merge a.pack -o memory://b.pack",
        ("torchext pack merge a.pack -o b.pack", "torchext pack push b.pack memory://b.pack"),
    ),
    ("name the pack with -o", lambda: pulled(""), lambda: pulled("-o b.pack")),
    # Runners
    ("the program's own arguments go after --", f"{PLAN} vllm --port 1", f"{PLAN} vllm -- serve a --port 1"),
    ("torchext run \0 -- \0", f"{PLAN} vllm", lambda: take(f"{PLAN} vllm -- serve a")),
    (
        "choose vllm or sglang",
        of("runners.inference", "_configure", "tgi", (), False),
        of("runners.inference", "_configure", "vllm", (), False),
    ),
    ("pass a list", partial(runners.plan, "command", "echo a"), planned("command", "echo", "a")),
    (
        "give a path or a URL",
        planned("command", "true", packs=""),
        planned("command", "true", packs="a.pack"),
    ),
    (
        "the runner takes",
        planned("neuron", "true", rounding=True),
        planned("neuron", "true", stochastic_rounding=True),
    ),
    ("choose \0", job(TRIAL, launcher="k8s"), job(TRIAL, launcher="slurm")),
    ("add --arch", f"{PLAN} --gpus 4 -- true", f"{PLAN} --gpus 4 --arch mi300x -- true"),
    ("name one; the fleet", f"{PLAN} --arch mi250,mi300x -- true", f"{PLAN} --arch mi250 -- true"),
    (
        "give the number in one node",
        f"{PLAN} --arch mi250 --gpus 4096 -- true",
        f"{PLAN} --arch mi250 --gpus 8 -- true",
    ),
    (
        "run this on such a node",
        f"{RUN} --arch mi300x -- true",
        having(
            "mi300x",
            lambda: runners.plan(
                "command", ["true"], system=replace(node("mi300x"), named=node("mi300x").found)
            ),
        ),
    ),
    (
        "leave out --strict",
        f"{RUN} --pack a.pack --tune --strict -- true",
        f"{RUN} --pack a.pack --tune -- true",
    ),
    ("name it with --pack", f"{RUN} --tune -- true", f"{RUN} --pack a.pack --tune -- true"),
    (
        "give --tune to a run on one AMD node",
        job(TRIAL, launcher="slurm", tune=True, packs="a.pack"),
        job(TRIAL, tune=True, packs="a.pack"),
    ),
    (
        "check the path, or make it with",
        f"{RUN} --pack b.pack -- true",
        (f"{BUILD} k.ll -o b.pack", f"{RUN} --pack b.pack -- true"),
    ),
    (
        "a script needs a #! line",
        ("echo true > s; chmod +x s", f"{RUN} -- ./s"),
        (file("s", "#!/bin/sh"), f"{RUN} -- ./s"),
    ),
    (
        "name a file in a directory that exists",
        f"{RUN} --metrics metrics/train.prom -- true",
        ("mkdir metrics", f"{RUN} --metrics metrics/train.prom -- true"),
    ),
    (
        "ROCm build in this environment",
        having("vllm", planned("vllm", "serve")),
        (program("vllm"), having("vllm program", planned("vllm", "serve"))),
    ),
    (
        "install ROCm's AITER, or set",
        (
            "export VLLM_ROCM_USE_AITER=1",
            having("aiter", lambda: runners.plan("vllm", ["serve"], system=runners.detect("mi300x"))),
        ),
        (
            "export VLLM_ROCM_USE_AITER=0",
            having("aiter", lambda: runners.plan("vllm", ["serve"], system=runners.detect("mi300x"))),
        ),
    ),
    ("leave it out", f"{PLAN} neuron --arch mi300x -- true", f"{PLAN} neuron -- true"),
    ("use a Trn or Inf instance", having("device", neuron(devices=())), having("device", neuron())),
    (
        "run this on an EC2 instance",
        having("device", neuron(devices=(), ec2=False)),
        having("device", neuron()),
    ),
    ("install libneuronxla", having("plugin", neuron(plugin=None)), having("plugin", neuron())),
    ("point NEURON_LIBRARY_PATH", having("plugin", neuron(refusal="no")), having("plugin", neuron())),
    (
        "install neuronx-cc",
        having("neuronx-cc", planned("neuron", "true")),
        (program("neuronx-cc"), having("neuronx-cc", planned("neuron", "true"))),
    ),
    # Primus
    ("use spaces, not tabs", job(TRIAL + "env:\n\tA: b"), job(TRIAL + "env:\n  A: b")),
    ("write each setting as", job(TRIAL + "steps=3\nlr: 1"), job(TRIAL + "steps: 3\nlr: 1")),
    ("save the file as UTF-8", job((TRIAL + "# é").encode("latin-1")), job(TRIAL + "# é")),
    ("set it, or give a default", job(TRIAL + "steps: ${N}"), job(TRIAL + "steps: ${N:3}")),
    ("a job needs name, framework and model", job("name: demo"), job(TRIAL)),
    (
        "change the experiment's settings under",
        (file("e.yaml", EXPERIMENT), job("experiment: e.yaml\nsteps: 3")),
        job("experiment: e.yaml\noverrides: {training.steps: 3}"),
    ),
    ("Primus's own settings go under", job(TRIAL + "zzz: 1"), job(TRIAL + "overrides: {zzz: 1}")),
    ("keep one", job(TRIAL + "name: other"), job(TRIAL)),
    ("use --pack", job(TRIAL + "env: {TORCHEXT_PACKS: a.pack}"), job(TRIAL, packs="a.pack")),
    ("use \0", job(EXPERIMENT.replace("torchtitan", "jax")), job(EXPERIMENT)),
    (
        "write true or false",
        job(EXPERIMENT + "    overrides: {training: {mock_data: maybe}}"),
        job(EXPERIMENT + "    overrides: {training: {mock_data: true}}"),
    ),
    ("or 'mock_data: true' for a trial", job(JOB), (job(TRIAL), job(JOB + "data: c4"))),
    (
        "use --launcher slurm, or --nodes 1",
        job(TRIAL + "nodes: 2"),
        (job(TRIAL + "nodes: 2", launcher="slurm"), job(TRIAL + "nodes: 2", nodes=1)),
    ),
    (
        "give it as a variable",
        job(TRIAL + "overrides: {hf_token: '0123'}"),
        job(TRIAL + "env: {HF_TOKEN: '0123'}"),
    ),
    (
        "each GPU's build adds to the pack",
        (file("j.yaml", TRIAL), f"{PLAN} primus j.yaml --prebuild b.pack"),
        f"{PLAN} primus j.yaml --prebuild b.pack --arch mi300x",
    ),
    ("start the framework yourself", job(TRIAL, "mi250"), planned("command", "torchrun", gpu="mi250")),
    (
        "put them in the job's 'overrides'",
        (file("j.yaml", TRIAL), f"{PLAN} primus j.yaml -- --seed 1"),
        job(TRIAL + "overrides: {seed: 1}"),
    ),
    ("put 'steps' in the job", job(TRIAL, steps=3), job(TRIAL + "steps: 3")),
    (
        "set PRIMUS_PATH",
        (file("j.yaml", TRIAL), having("primus-cli", planned("primus", job="j.yaml"))),
        (
            program("Primus/primus-cli"),
            "export PRIMUS_PATH=bin/Primus",
            having("primus-cli", planned("primus", job="j.yaml")),
        ),
    ),
    ("launcher needs it", having("srun", job(TRIAL, launcher="slurm")), having("srun", job(TRIAL))),
    (
        "or use --launcher slurm",
        having("GPU", job(TRIAL, None)),
        having("GPU", job(TRIAL, None, launcher="slurm")),
    ),
    ("choose a writable place", lambda: written("m.py/a/config"), lambda: written("config")),
    ("if another run took it", lambda: written("m.py"), lambda: written("config")),
    # Wheels
    ("give seconds", f"{WHEEL} --timeout 0", (environment(), f"{WHEEL} --timeout 60 --index .")),
    ("check --python", f"{WHEEL} --index .", (environment(), f"{WHEEL} --index .")),
    (
        "install torch first, or name a --python",
        (environment(torch=None), f"{WHEEL} --index ."),
        (environment(), f"{WHEEL} --index ."),
    ),
    (
        "install the build of torch for your GPUs",
        (environment(cuda=None), f"{WHEEL} --index ."),
        ("rm -r venv", environment(), f"{WHEEL} --index ."),
    ),
    (
        "may need a longer --timeout",
        (environment(), f"{WHEEL} --index . --timeout 1e-9"),
        f"{WHEEL} --index .",
    ),
    ("check --index", (environment(), f"{WHEEL} --index absent"), f"{WHEEL} --index ."),
    ("check your credentials", (environment(), served(401)), served(b"")),
    ("try again, or use --index", (environment(), served(503)), served(b"")),
    (
        "or name a folder of wheels with --index",
        (environment(), served(lambda handler: None)),
        f"{WHEEL} --index .",
    ),
]


def sha256sum():
    return subprocess.check_output(["sha256sum", "a.pack"], text=True).split()[0]


def address(text):
    return import_module("torchext.store.address").PackAddress.parse(text)


def pulled(flags):
    with wheelhouse.serve({"/": Path("a.pack").read_bytes()}) as (url, _):
        take(f"torchext pack pull {url}/ {flags}")


def written(path):
    (plan := runners.plan("command", ["true"])).write(Path(path).absolute(), "", "a test")
    runners.run(plan, log=False)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    take((pack("a.pack"), file("m.py", FACTORIES), file("k.ll", IR)))
    monkeypatch.setattr("torchext.building.prebuild.trace", stop)
    monkeypatch.setattr("torchext.building.session.BuildSession.include_helper", lambda _: None)
    monkeypatch.setattr("torchext.building.verify.run_command", stop)
    for owner, name in [(tempfile, "tempdir"), (sys, "path"), (sys, "argv")]:
        monkeypatch.setattr(owner, name, getattr(owner, name) and getattr(owner, name)[:])
    for name in ("ray", "transformers", "m"):
        monkeypatch.setitem(sys.modules, name, before := sys.modules.get(name))
        if before is None:
            del sys.modules[name]
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "TORCHEXT_CODEGEN": "triton"}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": f"{tmp_path}/hf", "no_proxy": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables):
        yield


def _pattern(words):
    return ".+".join(map(re.escape, words.split("\0")))


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("words", "fault", "cure"), FOLLOWED, ids=[row[0].replace("\0", "X") for row in FOLLOWED]
)
def test_the_fault_goes_once_the_hint_is_followed(words, fault, cure):
    with pytest.raises(Explained) as raised:
        take(fault)
    assert re.search(_pattern(words), raised.value.hint or ""), raised.value
    with suppress(Started):
        take(cure, raised.value.hint)


@pytest.mark.usefixtures("here")
def test_verify_runs_one_job_at_a_time_as_the_hint_on_memory_says(monkeypatch):
    monkeypatch.setattr("torchext.building.verify.run_command", started := mock.Mock(side_effect=Started))
    with pytest.raises(TorchextError, match="at least 1"):
        take("torchext verify a.pack -j 0 -- true")
    with pytest.raises(Started):
        take("torchext verify a.pack -j 1 -- true")
    assert started.call_args.kwargs["parallel"] == 1


# These need a job or a server. Each test named here meets the fault, or does as the hint says, or both.
ELSEWHERE = {
    "or leave this GPU out": "a_kernel_that_needs_too_much_lds_falls_back_as_on_a_node_or_fails_the_build",
    "keep that constexpr out of messages": "a_kernel_prints_only_what_is_in_the_source",
    "or --codegen auto": "an_old_clang_is_an_error_with_both_versions_and_its_message "
    "under_auto_tritons_llvm_takes_over_and_says_why",
    "add --any-size if sizes vary": "a_dynamic_graph_serves_a_first_input_where_the_build_says_so",
    "torchext build --like PACK": "a_pack_is_made_again_for_this_torch_and_a_new_gpu_whole_or_not_at_all",
    "build that code into the image": "a_graph_for_the_cpu_is_refused "
    "questions_finished_builds_and_our_own_tools_pass",
    "torchext run --tune --pack": (
        "a_graph_that_must_be_timed_names_its_cure_and_is_forgotten_once_that_has_run"
    ),
    "build it again: torchext build PACK": (
        "an_old_slice_that_flushes_is_a_miss_until_its_pack_is_built_again"
    ),
    "record a run on this node": "recorded_graph_and_kernels_serve_another_node",
    "backend=torch._inductor.compile": "a_graph_that_cannot_be_stored_is_an_error_whose_cure_works",
    "torch.compile's default backend": (
        "a_source_that_compiles_its_blocks_gives_their_graphs_and_another_backends_fail"
    ),
    "build it with torchext.compile_kernel": "the_example_of_one_kernel_runs",
    "one graph serves them all": "ranks_that_meet_one_length_each_need_the_flag_that_the_error_names",
    "--gpus N shows it N": "a_job_that_lacks_gpus_is_told_of_the_flag",
    "values are guessed there": "a_job_that_dies_of_a_guess_is_told_where_to_stop",
    "--gpus gives it up to": "ray_counts_the_virtual_gpus_and_a_job_that_wants_more_is_told_so",
    "it must call torch.compile": "a_command_that_compiles_nothing_is_an_error "
    "an_endless_script_stops_after_its_steps_and_leaves_the_files",
    "put that call under": "a_bad_factory_is_told_what_is_wrong "
    "a_file_imports_its_neighbours_and_does_not_run_as_a_script",
    "the model must compute on tensors": "a_bad_factory_is_told_what_is_wrong a_dict_is_passed_by_keyword",
    "turn freezing off": "the_compiler_is_never_given_guessed_values",
    "lets it read and write there": "the_flag_that_a_refusal_gives_opens_that_address_alone",
    "with --allow-host all it runs": "without_the_kernels_help_it_takes_the_users_consent",
    "--allow-writes relies": "without_a_lock_it_takes_the_users_consent",
    "the results are kept": "results_of_tuning_outlast_a_pack_that_cannot_take_them",
    "`torchext pack push` writes one": "what_is_absent_or_no_pack_is_named",
    "`docker login` gives credentials": "dockers_credentials_are_used_and_never_shown",
    "push to a tag": "a_digest_is_not_pushed_to_and_is_no_secret "
    "a_tag_follows_each_push_and_a_digest_does_not",
    "build from source with --build": "a_bad_wheel_never_replaces_what_is_installed "
    "on_rocm_the_source_build_is_given_and_run_when_asked",
}
# No test follows these, for the reason that each has.
NOT_FOLLOWED = {
    "it takes another installation": (
        *("install the build of torch that the nodes run", "reinstall ", "pip install it", "install either"),
        *("keep torch/include", "that this torchext supports", "install torch again", "it needs a package"),
        *("run the torchext that is installed beside", "add what it asks for"),
    ),
    "it takes a larger machine": (
        *(
            "check that it has room",
            "make room there",
            "name a larger one in TMPDIR",
            "-j 1 runs one process",
        ),
        "use several packs",
    ),
    "it takes a GPU": ("record it there", "export a package on each", "or record a run on one node"),
    "it asks for no change": (
        *(
            "this run adds the tuned graph",
            "it is asked again after",
            "its own output is above",
            "start again",
        ),
        *("run this again", "ask the index's owner", "please report it"),
    ),
    "it takes two more builds": (
        *(
            "move it to a module of its own",
            "name this rank in --ranks",
            "leave out --train",
            "sets that bound",
        ),
    ),
}


def test_every_hint_has_a_row():
    known = [
        *(row[0] for row in FOLLOWED),
        *ELSEWHERE,
        *(words for each in NOT_FOLLOWED.values() for words in each),
    ]

    def fits(words, hint):  # words that are mostly values would fit any
        return words == hint if "\0" in words else words in hint

    assert [each for each in hints() if not any(fits(words, each[0]) for words in known)] == []
    tests = "".join(path.read_text() for path in tools.TESTS.glob("*/test_*.py"))
    assert [name for name in " ".join(ELSEWHERE.values()).split() if f"def test_{name}(" not in tests] == []
