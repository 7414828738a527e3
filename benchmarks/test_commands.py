from functools import partial
from pathlib import Path

from racing import models
from racing.race import in_new_process

EXAMPLE = str(Path(__file__).parents[1] / "examples/train.py")
LENGTHS = str(Path(__file__).parents[1] / "tests/support/commands/lengths.py")


def test_a_build_for_many_ranks(race, results):
    build = partial(in_new_process, models.prebuild_ranks, EXAMPLE)
    samples = race({"16": partial(build, 2), "1024": partial(build, 128)})
    results.compare("DDP as 1,024 ranks", "The same as 16 ranks", samples["1024"], samples["16"], 1 / 1.5)


def test_a_build_for_many_ranks_whose_lengths_differ(race, results):
    build = partial(in_new_process, models.prebuild_ranks, LENGTHS)
    samples = race({"8": partial(build, 1), "1024": partial(build, 128)})
    for measure, unit in (("seconds", "s"), ("cpu_seconds", "CPU s")):
        work, pair = f"Lengths that differ, as 1,024 ranks ({unit})", (samples["1024"], samples["8"])
        results.compare(work, "The same as 8 ranks", *pair, 1 / 1.5, measure=measure, unit=unit)
