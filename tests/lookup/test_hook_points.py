"""Each name of Triton's that the hook uses goes missing in turn, and costs only what needs it."""

import json

import pytest

from support import tools

SERVED, BUILT = "hits", "builds"
# What is still done without each name. The listener and the stages hook are features that Triton may lack.
POINTS = {
    "triton.compiler.compiler.compile": (),
    "triton.compiler.compiler.CompiledKernel": (),
    "triton.compiler.make_backend": (),
    "triton.runtime.jit.JITCallable": (),
    "triton._C.libtriton.get_cache_invalidating_env_vars": (),
    "triton.knobs.amd": (),
    "triton.knobs.language.default_fp_fusion": (),
    "triton.backends.amd.compiler.HIPBackend.parse_options": (),
    "triton.backends.amd.compiler.HIPBackend.pack_metadata": (),
    "triton.compiler.compiler.filter_traceback": (SERVED,),
    "triton.compiler.ASTSource.make_ir": (SERVED,),
    "triton.backends.compiler.Language": (SERVED,),
    "triton.backends.amd.compiler.HIPBackend.add_stages": (SERVED,),
    "triton._C.libtriton.ir.parse_mlir_module": (SERVED,),
    "triton.backends.amd.driver.compile_module_from_src": (SERVED, BUILT),
    "triton.runtime.autotuner.Autotuner.prune_configs": (SERVED, BUILT),
    "triton.runtime.cache.get_cache_manager": (SERVED, BUILT),
    "triton.knobs.cache.dir": (SERVED, BUILT),
}
OPTIONAL = ("triton.knobs.compilation.listener", "triton.knobs.runtime.add_stages_inspection_hook")

PROGRAM = """
import functools, json, logging, os, sys, traceback, triton, triton.language as tl, torchext
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from torchext.targets.installed import triton_identity

@triton.jit
def fill(x, VALUE: tl.constexpr):
    tl.store(x, VALUE)

def compile(value):
    src = ASTSource(fill, {"x": "*i32", "VALUE": "constexpr"}, {"VALUE": value})
    return triton.compile(src, GPUTarget("hip", "gfx942", 64))

def hide(point):
    # From torchext alone, as after a renaming: Triton goes on working.
    *path, name = point.split(".")
    owner = sys.modules.get(".".join(path)) or functools.reduce(getattr, path[1:], triton)

    def refuse():
        if sys._getframe(2).f_globals["__name__"].startswith("torchext"):
            raise AttributeError(name)

    class Hidden(type(owner)):
        def __getattribute__(self, asked):
            asked == name and refuse()
            return super().__getattribute__(asked)

    class Method:
        def __get__(self, *bound, function=vars(owner).get(name)):
            refuse()
            return function.__get__(*bound)

    if isinstance(owner, type):
        setattr(owner, name, Method())
    else:
        owner.__class__ = Hidden

def record():
    with torchext.enable():
        compile(1)

def without(point):
    hide(point)
    os.environ["TORCHEXT_CACHE_DIR"] += point
    warnings = []
    logging.getLogger("torchext").addFilter(lambda record: warnings.append(record.getMessage()))
    with torchext.enable(recorded):
        kernels = [compile(value) for value in (1, 2, 2)]
    assert all(kernel.kernel.startswith(b"\\x7fELF") for kernel in kernels)
    dict(kernels[0].metadata_group)  # its file is written on demand
    try:
        with torchext.enable(recorded, strict=True):
            strict = compile(1).name
    except (torchext.UnsupportedError, torchext.StrictMiss):
        strict = "error"
    done = [what for what, kernel in zip(("hits", "builds"), kernels) if hasattr(kernel, "recipe")]
    print(json.dumps({point: [done, warnings, strict]}), flush=True)

def in_a_child(function, *arguments):
    if not os.fork():
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()

recorded = os.environ["TORCHEXT_CACHE_DIR"]
triton_identity(), compile(1), compile(2)
in_a_child(record)
for point in sys.argv[1:]:
    in_a_child(without, point)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("points")
    (directory / "program.py").write_text(PROGRAM)
    env = {
        "TORCHEXT_CACHE_DIR": str(directory / "cache"),
        "TORCHEXT_CODEGEN": "triton",
        "MLIR_DISABLE_MULTITHREADING": "1",
    }
    done = tools.python(directory / "program.py", *POINTS, *OPTIONAL, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return {point: found for line in done.stdout.splitlines() for point, found in json.loads(line).items()}


@pytest.mark.parametrize("point", POINTS)
def test_a_missing_point_warns_once_and_costs_only_its_feature(outcomes, point):
    done, warnings, strict = outcomes[point]
    assert (tuple(done), len(warnings)) == (POINTS[point], 1), warnings
    assert strict == ("fill" if SERVED in done and "compile_module" not in point else "error")


@pytest.mark.parametrize("point", OPTIONAL)
def test_a_feature_that_triton_lacks_costs_nothing(outcomes, point):
    assert outcomes[point] == [[SERVED, BUILT], [], "fill"]
