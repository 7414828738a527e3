"""Ranks share a graph where its code differs only in the names of its process groups."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed import _functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from support.inductor_cpu import Graphs, serve, shared_inductor_cache  # noqa: F401
from torchext.graphs import groups
from torchext.graphs.entry import Entry
from torchext.graphs.key import Place
from torchext.store import Store


@pytest.fixture
def graphs():
    return Graphs(Store.open())


@contextmanager
def as_rank(rank, size=2):
    """Yields that rank's group, in a world of 8."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=8)
    try:
        yield dist.new_subgroups(size)[0]
    finally:
        dist.destroy_process_group()


def summed(group):
    return lambda x: collectives.all_reduce(x @ x, "sum", group.group_name)


def misses(graphs, rank, size=2, **arguments):
    with as_rank(rank, size) as group:
        return serve(graphs, summed(group), torch.ones(4, 4), **arguments)[1]


def test_a_stored_graph_calls_this_ranks_own_group(graphs):
    assert list(misses(graphs, 0)) == ["never seen"]
    with as_rank(7) as group:
        result, missed = serve(graphs, summed(group), torch.ones(4, 4))
        assert (missed, result.tolist()) == ({}, [[4.0] * 4] * 4)
        stored, _ = Entry.from_bytes(graphs.store.get(*graphs.log.entries[0])).load(
            Place([], None, [group.group_name])
        )
        assert f"'sum', '{group.group_name}')" in stored.compiled_fw.result.source_code


def test_a_group_of_another_size_misses(graphs):
    misses(graphs, 0)
    assert "the sizes of its process groups is [4] here, and was [2]" in misses(graphs, 0, 4)["other option"]


class AskForRank(CustomGraphPass):
    """As bucketing does."""

    def __call__(self, graph):
        [node] = [node for node in graph.nodes if "all_reduce" in str(node.target)]
        dist.get_rank(dist.distributed_c10d._resolve_process_group(node.args[-1]))

    def uuid(self):
        return "ask for rank"


def test_code_that_a_pass_wrote_for_a_rank_serves_that_position_alone(graphs):
    options = {"post_grad_custom_post_pass": AskForRank()}
    misses(graphs, 0, options=options)
    assert misses(graphs, 6, options=options) == {}
    assert misses(graphs, 7, options=options) == {
        "other rank": "its code is written for rank in process group 0 0, not 1"
    }


def test_a_name_is_taken_out_only_where_a_collective_gets_it():
    code = "b = torch.ops._c10d_functional.all_reduce_.default(a, 'sum', '3')\n# '3'\nmeta = {'3': 1}\n"
    assert groups.with_names(groups.without_names(code, ["3"]), ["a1"]) == code.replace("'3')", "'a1')")
    assert groups.is_portable(code, ["3"])
    assert not groups.is_portable(code + "torch.ops.mine.reduce(b, '3')", ["3"])
