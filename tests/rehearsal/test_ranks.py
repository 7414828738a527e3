"""Few ranks are traced, and every kind is among them."""

import random

import pytest

from torchext.errors import BuildError
from torchext.keys.sizes import Signature
from torchext.rehearsal.lengths import Lengths
from torchext.rehearsal.messages import World
from torchext.rehearsal.ranks import dimensions, explore


def traced(nodes, compiles, groups=()):
    compiled = {0: compiles(0)}
    for ranks in explore(dimensions(World(nodes, 8), map(tuple, groups)), compiled):
        compiled |= {rank: compiles(rank) for rank in ranks}
    everything = set().union(*map(compiles, range(nodes * 8)))
    assert set().union(*compiled.values()) == everything
    return sorted(compiled)


def test_ranks_that_add_nothing_to_the_first_cost_one_run():
    assert traced(128, lambda rank: {"step", "evaluation"} if rank == 0 else {"step"}) == [0, 1023]


@pytest.mark.parametrize(
    ("compiles", "groups", "most"),
    [
        (lambda rank, size: {rank % 8}, lambda size: [range(8), range(0, size, 8)], 10),
        (lambda rank, size: {rank % 2}, lambda size: [range(2), range(0, size, 2)], 8),
        (lambda rank, size: {rank == 0}, lambda size: [range(size)], 6),
        (lambda rank, size: {rank == size - 1}, lambda size: [range(size)], 12),
        # Pipeline stages, of which only the last differs by its tensor-parallel position.
        (
            lambda rank, size: {(stage := rank * 4 // size, stage == 3 and rank % 4)},
            lambda size: [range(4), range(0, size // 4, 4), range(0, size, size // 4)],
            17,
        ),
    ],
)
def test_the_runs_do_not_grow_with_the_job(compiles, groups, most):
    counts = [len(traced(n, lambda rank, n=n: compiles(rank, n * 8), groups(n * 8))) for n in (16, 128, 1024)]
    assert counts[0] == counts[1] == counts[2] <= most


def test_ranks_that_all_differ_are_all_traced():
    assert traced(3, lambda rank: {rank}) == list(range(24))


def signature(function, length, *, is_dynamic):
    return Signature(function, "hints", "", {"x": [[None if is_dynamic else length], [1]]}, {"x": [length]})


def with_lengths(nodes, lengths_of, *, stages=1, any_size=False):
    """The ranks that are traced, and the hints in the pack, if each rank acts as Dynamo and a build do."""
    size, lengths = nodes * 8, Lengths(any_size=any_size, is_bounded=True)
    compiled, widened, hints = {}, set(), []

    def trace(rank):
        function, (first, *later) = f"stage {rank * stages // size}", lengths_of(rank)
        graphs = [signature(function, first, is_dynamic=False)]
        if lengths.hints_for(rank, graphs[0]):
            widened.add(rank)
            graphs = [signature(function, first, is_dynamic=True)]
        elif others := [length for length in later if length != first]:
            graphs.append(signature(function, others[0], is_dynamic=True))
        hints.extend(each.function for graph in graphs for each in lengths.keep(rank, graph))
        compiled[rank] = {(graph.function, graph.key) for graph in graphs}

    trace(0)
    for ranks in explore(
        dimensions(World(nodes, 8), [tuple(range(0, size, size // stages))]), compiled, widened
    ):
        for rank in sorted(ranks - compiled.keys()):
            trace(rank)
    return sorted(compiled), sorted(hints)


def shard(rank):
    return random.Random(rank).sample(range(100, 100_000), 3)


@pytest.mark.parametrize("nodes", [1, 128])
def test_lengths_that_differ_by_rank_cost_one_run_and_leave_a_hint(nodes):
    assert with_lengths(nodes, shard) == ([0, nodes * 8 - 1], ["stage 0"])


def test_lengths_are_seen_to_differ_where_the_first_ones_happen_to_agree():
    assert with_lengths(128, lambda rank: [512, *shard(rank)]) == ([0, 1023], ["stage 0"])


def test_a_short_last_batch_on_each_rank_leaves_no_hint():
    assert with_lengths(128, lambda rank: [32, 7]) == ([0, 1023], [])


def test_each_stage_of_a_pipeline_gets_its_hint_at_a_cost_that_does_not_grow():
    (few, hints), (many, _) = (with_lengths(nodes, shard, stages=4) for nodes in (16, 1024))
    assert (len(few), hints) == (len(many), [f"stage {number}" for number in range(4)])


def test_ranks_that_meet_one_length_each_need_the_flag_that_the_error_names():
    with pytest.raises(BuildError, match=r"(?s)each rank compiles stage 0 .*add --any-size"):
        with_lengths(128, lambda rank: shard(rank)[:1])
    few, many = (with_lengths(nodes, lambda rank: shard(rank)[:1], any_size=True)[0] for nodes in (16, 1024))
    assert len(few) == len(many) <= 10
