"""Few ranks are traced, and every kind is among them."""

import pytest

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
