from functools import partial
from pathlib import Path

from racing import models
from racing.race import in_new_process

EXAMPLE = str(Path(__file__).parents[1] / "examples/train.py")


def test_a_build_for_many_ranks(race, results):
    build = partial(in_new_process, models.prebuild_ranks, EXAMPLE)
    samples = race({"16": partial(build, 2), "1024": partial(build, 128)})
    results.compare("DDP as 1,024 ranks", "The same as 16 ranks", samples["1024"], samples["16"], 1 / 1.5)
