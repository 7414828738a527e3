"""Generated programs are stored in one process, and run in another, changed or not, under another hash seed.

DIFFERENTIAL="FIRST COUNT [KIND ...]" chooses the seeds and the kinds of part. `-s` shows the counts.
"""

import json
import os
from collections import Counter

import pytest

from support import generated, tools
from support.frames import needs_frames

pytestmark = [needs_frames, pytest.mark.slow, pytest.mark.differential]
BATCH = 200  # programs in a process


def test_a_stored_program_gives_what_a_fresh_compile_would(tmp_path):
    first, count, *kinds = os.environ.get("DIFFERENTIAL", "0 16").split()
    end, reports = int(first) + int(count), []
    for start in range(int(first), end, BATCH):
        for hash_seed, role in enumerate(("build", "node"), start + 1):
            arguments = (tmp_path, role, start, min(BATCH, end - start), *kinds)
            done = tools.python(
                "-m", "support.differential", *arguments, env={"PYTHONHASHSEED": str(hash_seed)}
            )
            assert done.returncode == 0, done.stderr
        reports += map(json.loads, done.stdout.splitlines())

    wrong = [each for each in reports if each["wrong"]]
    for each in wrong:
        print(each, generated.generate(each["seed"], kinds or generated.KINDS).text)
    same = [each for each in reports if each["changed"] is None and "?" not in str(each["kinds"])]
    hits = Counter(form for each in same for form in each["hit"])
    print(f"{len(reports)} programs, {len(wrong)} wrong; of {len(same)} unchanged, these hit: {dict(hits)}")
    print(Counter((form, cause(each)) for each in wrong for form in each["wrong"]))
    assert (len(reports), [each["seed"] for each in wrong]) == (int(count), [])
    # A lowered graph has no frame.
    forms = (["graphs"] if {"float", "storage"} & {*each["kinds"]} else ["frames", "graphs"] for each in same)
    assert [each for each, wanted in zip(same, forms, strict=True) if {*wanted} - {*each["hit"]}] == []


def cause(report):
    """The kind of the part that changed, unless another is wrong with no change."""
    kinds = report["kinds"]
    return "set?" if "set?" in kinds else "none" if report["changed"] is None else kinds[report["changed"]]
