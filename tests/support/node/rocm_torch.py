"""A torch that calls HIP and passes for a ROCm build, made of links to the installed CUDA wheel's files.

Only NVIDIA's libraries and two Python files differ. So `torch.cuda`, the allocator, streams, graph capture,
Inductor's autotuner and its static launcher are torch's own, and nothing under `#ifdef USE_ROCM` is there.
"""

import functools
import hashlib
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from support import fake_hip

_HERE = Path(__file__).parent
_WHEEL = Path(importlib.util.find_spec("torch").origin).parent
_VERSIONS = {"cuda": None, "hip": "7.2.53211", "rocm": "7.2.4"}
_NVIDIAS = r"_*cu[a-zA-Z]|nv|nccl"
# The rest of what USE_ROCM would change. It runs as soon as torch._C is loaded.
_AS_ROCM = """
ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib", "libtorch_hip.so"))
_C._cuda_getArchFlags = lambda: "gfx90a gfx942 gfx950 gfx1100"
_C._cudnn.is_cuda = False
_C._cudnn.getRuntimeVersion = _C._cudnn.getCompileVersion = lambda: (3, 5, 1)
_C._cudnn.getVersionInt = lambda: 3005001
"""


def is_possible():
    return (_WHEEL / "lib/libtorch_cuda.so").exists()


@functools.cache
def directory():
    """Where to import it from. It is made once for each wheel."""
    sources = [Path(__file__), *sorted(_HERE.glob("*.cpp")), _WHEEL / "version.py"]
    digest = hashlib.sha256(bytes(_WHEEL) + b"".join(path.read_bytes() for path in sources)).hexdigest()
    made = fake_hip.library().with_name(f"torch-{digest[:16]}")
    with FileLock(made.with_suffix(".lock")):
        if not made.exists():
            shutil.rmtree(draft := made.with_suffix(".draft"), ignore_errors=True)
            _link_files(draft / "torch")
            _build_libraries(draft / "torch/lib")
            draft.rename(made)
    return made


def _link_files(torch):
    (torch / "lib").mkdir(parents=True)
    for path in (*_WHEEL.iterdir(), *_WHEEL.glob("lib/*")):
        if path.name not in ("lib", "__pycache__", "__init__.py", "version.py"):
            (torch / path.relative_to(_WHEEL)).symlink_to(path)
    overrides = "".join(f"{name} = {value!r}\n" for name, value in _VERSIONS.items())
    version = re.sub(r"(?m)^(cuda|hip|rocm)\b.*\n", "", (_WHEEL / "version.py").read_text())
    (torch / "version.py").write_text(re.sub(r"\+cu\d+", "+cudaoverhip", version) + overrides)
    start, symint, rest = (_WHEEL / "__init__.py").read_text().partition("\nclass SymInt")
    start = start.replace('"libcudart.so" not in _maps', "True")  # or it would load NVIDIA's own libraries
    (torch / "__init__.py").write_text(start + _AS_ROCM + symint + rest)


def _build_libraries(lib):
    """One library answers to the names of all of NVIDIA's."""
    ours = sorted(_WHEEL.glob("lib/lib[ct]*.so"))
    needed = set(re.findall(r"\[(lib(?:cu|nv|nccl)[^]]*)]", _output("readelf", "-d", *ours)))
    wanted = dict(re.findall(rf" U ((?:{_NVIDIAS})\w*)@?(\S*)", _output("nm", "-Du", *ours)))
    headers = [*_WHEEL.parent.glob("nvidia/cu*/include"), fake_hip.hip_headers()]
    headers.append(fake_hip.hip_headers().parents[1] / "nvidia/include")
    _compile("-c", _HERE / "cuda_over_hip.cpp", *(f"-I{path}" for path in headers), "-o", lib / "shim.o")

    lacking = wanted.keys() - set(_output("nm", "-j", "--defined-only", lib / "shim.o").split())
    (lib / "stubs.cpp").write_text("#include <cstdio>\n#include <cstdlib>\n" + "".join(map(_stub, lacking)))
    (lib / "versions").write_text(
        "".join(
            f"{version} {{ {''.join(f'{name};' for name in wanted if wanted[name] == version)} }};\n"
            for version in set(wanted.values()) - {""}
        )
    )
    hip = fake_hip.library()
    flags = [f"-Wl,--version-script={lib}/versions", f"-Wl,-rpath,{hip.parent}", "-Wl,-soname,libcuda.so.1"]
    _compile("-shared", lib / "stubs.cpp", lib / "shim.o", hip, *flags, "-o", lib / "libcuda.so.1")
    for name in needed - {"libcuda.so.1"}:
        (lib / name).symlink_to("libcuda.so.1")
    flags = [f"-I{_WHEEL}/include", f"-L{lib}", "-ltorch_cpu", "-Wl,-rpath,$ORIGIN"]
    _compile("-shared", _HERE / "rocm_hooks.cpp", *flags, "-o", lib / "libtorch_hip.so")


def _stub(name):
    """A call to the runtime or the driver stops the process. BLAS and its like compute nothing."""
    if re.match(r"_*cuda[A-Z]|cu(?!File)[A-Z]", name):
        return f'extern "C" void {name}() {{ fputs("cuda_over_hip lacks {name}\\n", stderr); abort(); }}\n'
    return f'extern "C" long {name}() {{ return 0; }}\n'


def _compile(*arguments):
    subprocess.run(["c++", "-std=c++20", "-w", "-fPIC", *arguments], check=True)


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
