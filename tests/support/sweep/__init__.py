"""Holds the virtual GPU against torch's own samples and lists of names. Importing this does not import torch.

The reference is the stand-in node, where the host code of torch's GPU kernels decides shapes, types and
strides. Where that needs a library or values, the CPU's shapes and types are.
"""

import collections
import functools
import json
import re

from support.fake_hip import MI300X
from support.node import RocmNode
from support.virtual_jobs import run_on_gpus
from torchext.processes.child import python_running
from torchext.targets import PROFILES

REFUSAL = re.compile(r"NotImplementedError: a virtual GPU has no (?:operator )?(\S+)")
_NODE_LACKS = re.compile("AcceleratorError|OutOfMemory|NVRTC|MIOpen|INTERNAL ASSERT|cusolver|CUBLAS|CUSPARSE")
_WALK = "import json, sys; from support.sweep.operators import walk; walk(*json.loads(sys.argv[1]))"


def run(directory, share, names=()):
    """For each verdict, the calls of operators and modules that got it. And what each public name raised."""
    on_node, on_virtual = str(directory / "node.jsonl"), str(directory / "virtual.jsonl")
    arguments = json.dumps([on_node, ["cuda", "cpu"], share, names])
    RocmNode(directory, [MI300X]).run(_WALK, arguments, env={"FAKE_HIP_LOG": "/dev/null"}, timeout=7200)
    words = tuple(python_running("support.virtual_jobs", "main_for_forks"))
    walks = functools.partial(_on_virtual, on_virtual, share, names)
    [found] = run_on_gpus([PROFILES["mi300x"]], walks, words=words, seconds=7200)
    return {"calls": judged(on_node, on_virtual), **found}


def _on_virtual(path, share, chosen):
    from support.sweep import names, operators

    operators.walk(path, ["cuda"], share, chosen)
    return {"names": names.walk(5 * share), "lacking": operators.lacking()}


def judged(on_node, on_virtual):
    references, verdicts = _read(on_node), collections.defaultdict(dict)
    for (name, _, call), ours in _read(on_virtual).items():
        node, cpu = (references.get((name, device, call)) for device in ("cuda", "cpu"))
        verdicts[_verdict(ours, node, cpu, call)][name, call] = ours, node, cpu
    return verdicts


def _read(path):
    with open(path) as file:
        return {tuple(line[:3]): line[3] for line in map(json.loads, file)}


def _verdict(ours, node, cpu, call):
    """Each is a list of (type, shape, strides), or an error's text, or None if the call was not reached."""
    if isinstance(ours, str):
        if REFUSAL.match(ours):
            return "refused"
        is_invalid = (isinstance(node, str) and not _NODE_LACKS.search(node)) or (
            not isinstance(node, list) and isinstance(cpu, str)
        )
        return "raises, as it should" if is_invalid or (call == "process" and ours == cpu) else "raises"
    if ours == node:
        return "as on the node"
    shapes, nodes, cpus = (
        [each[:2] for each in results] if isinstance(results, list) else None for results in (ours, node, cpu)
    )
    if shapes == nodes:
        return "other strides"
    if shapes == cpus and (nodes is None or [each[0] for each in nodes] == [each[0] for each in shapes]):
        return "as on the CPU"
    return "no reference" if nodes is None and cpus is None else "other shapes"
