"""From a compile request to a recipe that holds for every target."""

import base64
from pathlib import Path

from torchext.compiler.exclusive import quietly
from torchext.compiler.options import resolve_options
from torchext.compiler.recipe import Recipe
from torchext.compiler.request import KernelRequest
from torchext.compiler.trace import diagnostics_as_errors, trace_front_end, with_numbered_callees
from torchext.targets import TARGETS


def recipe_of(request: KernelRequest) -> Recipe:
    """Runs the front end once for each group of targets that it cannot tell apart: usually once."""
    traces = {request.target: request.trace}
    distinct = [request.trace]
    rejections = {}
    libraries = request.libraries
    opaque = request.opaque
    for target in () if opaque and opaque.may_ask_the_gpu else sorted(TARGETS.keys() - {request.target}):
        try:
            options = resolve_options(request.identity.options, target, libraries)
            trace = next((trace for trace in distinct if trace.holds_for(target, options)), None)
            if trace is None:
                with quietly(), diagnostics_as_errors():
                    distinct.append(trace := trace_front_end(request.src, target, options))
        except Exception as error:  # what another target makes of the kernel must not fail this one
            rejections[target] = {"type": type(error).__name__, "message": str(error)}
        else:
            traces[target] = trace
    if opaque:  # its key stands for one output
        traces = {target: trace for target, trace in traces.items() if trace.output == request.trace.output}
        rejections = {}
    sources = {target: trace.text for target, trace in traces.items() if not trace.error}
    rejections |= {target: trace.rejection for target, trace in traces.items() if trace.error}
    if request.withheld:
        sources = {target: with_numbered_callees(text) for target, text in sources.items()}
        messages = (why["message"] for why in rejections.values())
        request.refuse_outside_strings("\n".join({*sources.values(), *messages}))
    return Recipe(
        request.identity,
        request.src.language.name.lower(),
        request.signature,
        sources,
        rejections,
        libraries={
            name: base64.b64encode(Path(path).read_bytes()).decode() for name, path in libraries.items()
        },
        restriction=f"it reads {opaque}, and its code may differ on another GPU" if opaque else "",
    )
