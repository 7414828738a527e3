"""What programs may rely on. A change here that is not an addition breaks them."""

import argparse
import dataclasses
import inspect

import pytest

import torchext
from support import tools
from torchext import runners, settings
from torchext.building.report import BuildReport, KernelReport, RunReport, SliceReport
from torchext.cli.main import COMMANDS, build_parser
from torchext.job.misses import Miss
from torchext.job.stats import Stats
from torchext.rehearsal.command import Command
from torchext.workloads import SourceOptions

FUNCTIONS = {
    "compile_kernel": "fn * signature constexprs archs options codegen",
    "compile_llvm_ir": "path * archs lds wave_size codegen",
    "enable": "packs strict skip_tracing",
    "prebuild": "source archs output * codegen jobs allow_host allow_writes log record_command options",
    "stats": "",
    "wait": "",
}
CLASSES = ["BuildError", "FatKernel", "StrictMiss", "TorchextError", "UnsupportedError", "UsageError"]
FIELDS = {
    BuildReport: "profiles targets codegen kernels graphs notes output cache seconds runs log "
    "frames traced untimed modules",
    RunReport: "profile peak_memory memory world_size ranks steps ending requests refused skipped",
    Command: "words steps idle nnodes nproc_per_node gpus ranks any_size",
    KernelReport: "name key slices rejections",
    SliceReport: "size producer built",
    Stats: "hits builds misses graph_hits graph_misses details frame_hits frame_misses frame_details "
    "module_hits module_misses skippable_seconds",
    Miss: "kind name reason detail",
    SourceOptions: "dtype batch_sizes seq_lens dynamic mode inference_mode train autocast optimizer decode "
    "model_class trust_remote_code options any_size",
}
MODEL = (
    "--dtype --dynamic --mode --option --inference-mode --train --autocast --optimizer --batch-size "
    "--seq-len --decode --model-class --trust-remote-code "
    "--steps --idle --nnodes --nproc-per-node --gpus --ranks --any-size --allow-host --allow-writes --log"
)
FLAGS = {
    "build": f"--arch -o --output --codegen -j --jobs --ray --shard --record-command --like {MODEL} "
    "--lds --wave-size",
    "verify": f"--arch -j --jobs --like {MODEL}",
    "inspect": "--arch --kernel --asm --extract",
    "doctor": "--run --write-profile",
    "cache stats": "",
    "cache prune": "--max-size --save",
    "cache clear": "",
    "pack diff": "",
    "pack merge": "-o --output",
    "pack thin": "--arch -o --output",
    "pack push": "",
    "pack pull": "-o --output",
    "run": "--pack --strict --skip-tracing --tune --metrics --dry-run --arch --gpus --log --no-log",
    "wheel": "--install --build --index --python --arch --timeout",
}


def parameters(function):
    listed = list(inspect.signature(function).parameters.values())
    positional = [each.name for each in listed if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = [each.name for each in listed[len(positional) :]]
    return " ".join([*positional, *(["*", *named] if named else [])])


def flags(parser, path=()):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in action.choices:
                inner = build_parser(name)._subparsers._group_actions[0] if not path else action
                yield from flags(inner.choices[name], (*path, name))
            return
    given = [flag for action in parser._actions for flag in action.option_strings]
    assert given[:3] == ["-h", "--help", "--json"]
    yield " ".join(path), " ".join(given[3:])


def test_python_names():
    assert sorted(torchext.__all__) == sorted([*FUNCTIONS, *CLASSES])
    assert {name: parameters(getattr(torchext, name)) for name in FUNCTIONS} == FUNCTIONS
    assert all(inspect.isclass(getattr(torchext, name)) for name in CLASSES)
    assert {kind: " ".join(each.name for each in dataclasses.fields(kind)) for kind in FIELDS} == FIELDS
    assert " ".join(runners.__all__) == "Outcome Plan Request Runner System apply detect plan run status"


def test_commands_and_flags():
    assert dict(flags(build_parser(None))) == FLAGS


def test_variables():
    names = "ARCHS CACHE_DIR CLANG CODEGEN ENABLE FETCH_TIMEOUT HIP_LIBRARY PACKS SKIP_TRACING STRICT"
    assert list(settings.VARIABLES) == [f"TORCHEXT_{name}" for name in names.split()]


def test_importing_and_asking_for_help_load_neither_torch_nor_triton():
    program = f"""if True:
        import contextlib, sys, torchext
        from torchext.cli.main import main
        for command in [[], *([name] for name in {[*COMMANDS]})]:
            with contextlib.suppress(SystemExit):
                main([*command, "--help"])
        sys.exit(" ".join({{"torch", "triton"}} & set(sys.modules)) or 0)
    """
    done = tools.python("-c", program)
    assert (done.returncode, done.stderr, done.stdout.count("usage:")) == (0, "", len(COMMANDS) + 1)


@pytest.mark.parametrize(
    ("file", "code", "fault"),
    [
        ("store/a.py", "def f():\n    from torchext.compiler import build", "store may not import compiler"),
        ("compiler/a.py", "import torch\ntorch._C.f()", "a private name of torch"),
        ("cli/a.py", "from triton.runtime import jit", "an internal name of Triton"),
        ("graphs/a.py", "import torch\ntorch._C.unlisted()", "needs.py does not list it"),
        ("targets/a.py", "import torch", "targets may not use torch"),
        ("gpu/a.py", "from torchext.processes import send", "gpu reaches no other process"),
        ("job/a.py", "def f():\n    from torchext.job.b import g", "a circle of imports"),
        ("job/a.py", "if TYPE_CHECKING:\n    from torchext.job import b", "a circle of imports"),
    ],
)
def test_the_import_check_finds_a_breach(tmp_path, file, code, fault):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(code)
    (tmp_path / file).with_name("b.py").write_text(f"from torchext.{file.partition('/')[0]} import a")
    done = tools.python(tools.TESTS.parent / "scripts/check_imports.py", tmp_path)
    assert (done.returncode, fault in done.stderr) == (1, True)
