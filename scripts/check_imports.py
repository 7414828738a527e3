"""Checks that imports go one way, and that torch's and Triton's internals stay in their files."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each may import those before it.
LAYERS = (
    *("errors", "progress", "processes", "settings", "patching", "needs", "_imports"),
    *(
        "targets",
        "bundle",
        "store",
        "compiler",
        "runtime",
        "inductor",
        "_enable",
        "_autoload",
        "runners",
        "cli",
    ),
    "__main__",
)
PUBLIC_TRITON = re.compile(
    r"triton(\.language(\.extra(\.libdevice)?)?|\.(jit|cdiv|Config|TritonError|__version__))?"
)
USE_TRITONS_INTERNALS = {
    *(f"compiler/{name}.py" for name in ("direct", "fingerprint", "lowering", "options", "request", "trace")),
    *(
        "compiler/variables.py",
        "runtime/compiled_kernel.py",
        "runtime/serving.py",
        "runtime/triton_patches.py",
    ),
    "inductor/virtual/driver.py",
}


def imported(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names
            )
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"(torch|triton)(\.\w+)+", ast.unparse(node)):
            yield node.lineno, ast.unparse(node)


def fault(file: str, name: str) -> str | None:
    layer, (package, *rest) = file.partition("/")[0].removesuffix(".py"), name.split(".")
    if not package:
        return "a relative import"
    if package == "torchext" and rest and rest[0] in LAYERS and LAYERS.index(rest[0]) > LAYERS.index(layer):
        return f"{layer} may not import {rest[0]}"
    if package in ("torch", "triton") and LAYERS.index(layer) <= LAYERS.index("store"):
        return f"{layer} may not use {package}"
    if package == "torch" and layer != "inductor" and any(re.match(r"_[^_]", part) for part in rest):
        return "a private name of torch outside inductor/"
    if package == "triton" and file not in USE_TRITONS_INTERNALS and not PUBLIC_TRITON.fullmatch(name):
        return "an internal name of Triton outside the files listed for them"
    return None


def faults(root: Path) -> Iterator[str]:
    for path in sorted(set(root.rglob("*.py")) - {root / "__init__.py"}):
        for line, name in imported(ast.parse(path.read_text("utf-8"))):
            if found := fault(path.relative_to(root).as_posix(), name):
                yield f"{path}:{line}: {name}: {found}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else "torchext"))) or 0)
