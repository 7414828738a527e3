"""Where the ranks of a vLLM server lie, going by the command of one of its nodes."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

from torchext.libraries.vllm import nodes
from torchext.rehearsal import messages

DEFAULTS = {"tensor_parallel_size": 1, "data_parallel_size": 1, "nnodes": 1, "headless": False}


@pytest.fixture(autouse=True)
def _in_a_build(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(messages, "assignment", lambda: SimpleNamespace(gpus=None))


def parsed(**flags):
    spelt = {
        name.replace("dp", "data_parallel").replace("tp", "tensor_parallel"): it for name, it in flags.items()
    }
    return Namespace(**DEFAULTS | spelt)


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ({"tp_size": 2, "dp_size": 2}, "0123"),
        ({"tp_size": 4, "nnodes": 2, "node_rank": 1, "headless": True}, "01 01"),
        ({"tp_size": 2, "pipeline_parallel_size": 3, "nnodes": 3}, "01 01 01"),
        ({"tp_size": 2, "dp_size": 4, "dp_size_local": 2, "dp_address": "head"}, "0123 0123"),
        ({"dp_size": 3, "dp_size_local": 2, "dp_start_rank": 1, "headless": True}, "1 01"),
        ({"tp_size": 2, "dp_size": 2, "dp_rank": 1}, "01 01"),
        ({"tp_size": 16, "distributed_executor_backend": "ray"}, "01234567 01234567"),
        ({"tp_size": 3, "dp_size": 3, "dp_size_local": 1, "dp_backend": "ray"}, "012345 012"),
    ],
)
def test_all_ranks_run_here_each_on_the_device_that_its_node_gives_it(flags, devices):
    arguments = parsed(**flags)
    nodes.gather(arguments)
    nodes.gather(arguments)  # once when they are parsed, and once more by the engine
    wanted = [(node, int(device)) for node, own in enumerate(devices.split()) for device in own]
    found = [nodes.place(rank) for rank in range(len(wanted))]
    assert [(node - found[0][0], device) for node, device in found] == wanted
    assert (arguments.nnodes, arguments.headless) == (1, False)
    assert not {"ray", "head"} & set(vars(arguments).values())


def test_nodes_that_cannot_share_the_ranks_are_an_error():
    with pytest.raises(SystemExit, match="--nnodes 3 does not divide the server's 4 ranks"):
        nodes.gather(parsed(tp_size=4, nnodes=3))
