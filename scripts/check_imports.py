"""Checks that imports go one way, and that torch's and Triton's internals are listed and confined.

An import within a function or under TYPE_CHECKING counts as any other.
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each may import those before it.
LAYERS = """
    errors progress settings patching files redaction observation _imports processes sandbox
    targets bundle store job needs keys compiler loader graphs frames modules inductor lookup builders hooks
    gpu rehearsal libraries workloads _autoload runners building _backend contents wheels doctor cli __main__
""".split()  # noqa: SIM905
USE_TORCHS_INTERNALS = (
    *(
        "graphs/",
        "frames/",
        "inductor/",
        "lookup/",
        "builders/",
        "hooks/",
        "gpu/",
        "rehearsal/",
        "libraries/",
    ),
    *("workloads/calling.py", "workloads/placement.py"),
)
PATCH_OTHER_LIBRARIES = (
    *("sandbox/", "libraries/", "modules/"),
    *(f"builders/{name}" for name in ("aiter", "flydsl", "sglang")),
)
PUBLIC_TRITON = re.compile(
    r"triton(\.language(\.extra(\.libdevice)?)?|\.(jit|cdiv|Config|TritonError|__version__))?"
)
USE_TRITONS_INTERNALS = {
    *(f"compiler/{name}.py" for name in ("direct", "fingerprint", "lowering", "options", "request", "trace")),
    *("lookup/compiled_kernel.py", "lookup/kernel.py", "hooks/triton_patches.py", "hooks/winners.py"),
    *("compiler/library_names.py", "compiler/variables.py", "gpu/driver.py", "rehearsal/variants.py"),
    "compiler/checked_globals.py",
}
LISTED = set(re.findall(r"\w+", (Path(__file__).parents[1] / "torchext/needs.py").read_text("utf-8")))


def imported(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names
            )
        elif isinstance(node, ast.Attribute | ast.Call):
            text = re.sub(r"^private\('([\w.]+)'\)", r"torch.\1", ast.unparse(node))
            if re.fullmatch(r"(torch|triton)(\.\w+)+", text):
                yield node.lineno, text
            elif patched := re.match(
                r"(?:patches|early|attached)\.(?:set|wrap)\([^,]+, '(?!__|value)(\w+)'", text
            ):
                yield node.lineno, f"patched.{patched[1]}"


def fault(file: str, name: str) -> str | None:
    layer, (package, *rest) = file.partition("/")[0].removesuffix(".py"), name.split(".")
    if not package:
        return "a relative import"
    if package == "torchext" and rest and rest[0] in LAYERS and LAYERS.index(rest[0]) > LAYERS.index(layer):
        return f"{layer} may not import {rest[0]}"
    if layer == "gpu" and name.startswith(("torchext.processes", "torchext.sandbox", "subprocess")):
        return "gpu reaches no other process"
    if package in ("torch", "triton") and LAYERS.index(layer) <= LAYERS.index("store"):
        return f"{layer} may not use {package}"
    of_torch = package == "torch" and any(re.match(r"_[^_]", part) for part in rest)
    of_triton = package == "triton" and not PUBLIC_TRITON.fullmatch(name)
    if of_torch and not file.startswith(USE_TORCHS_INTERNALS):
        return "a private name of torch outside the files listed for them"
    if of_triton and file not in USE_TRITONS_INTERNALS:
        return "an internal name of Triton outside the files listed for them"
    is_patched = package == "patched" and not file.startswith(PATCH_OTHER_LIBRARIES)
    if (of_torch or of_triton or is_patched) and not LISTED.issuperset(rest):
        return "needs.py does not list it"
    return None


def circles(imports: dict[str, set[str]]) -> Iterator[str]:
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield f"a circle of imports: {' -> '.join(circle)}"
            imports[circle[0]].remove(circle[1])


def faults(root: Path) -> Iterator[str]:
    modules = {
        ".".join(["torchext", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): path
        for path in sorted({*root.rglob("*.py"), *root.rglob("*.pyi")} - {root / "__init__.py"})
    }
    imports: dict[str, set[str]] = {module: set() for module in modules}
    for module, path in modules.items():
        for line, name in imported(ast.parse(path.read_text("utf-8"))):
            if found := fault(path.relative_to(root).as_posix(), name):
                yield f"{path}:{line}: {name}: {found}"
            if (other := name if name in modules else name.rpartition(".")[0]) in modules:
                imports[module].add(other)
    yield from circles(imports)


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else "torchext"))) or 0)
