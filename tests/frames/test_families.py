"""Models that others wrote are stored in one process, and changed and loaded in another."""

import json

import pytest

from support import tools
from support.frames import needs_frames

OTHERS = (
    "gpt2 bert t5 vit mistral",
    "qwen3 gemma2 opt bart phi3",
    "falcon gpt_neox distilbert roberta mixtral",
)


@needs_frames
@pytest.mark.slow
@pytest.mark.parametrize("names", ["llama", *(OTHERS if tools.EXTENDED else [])])
def test_each_change_misses_or_gives_eagers_result(tmp_path, names):
    families = names.split()

    def run(role):
        done = tools.python("-m", "support.families", tmp_path, role, *families)
        assert done.returncode == 0, done.stderr
        return dict(map(json.loads, done.stdout.splitlines()))

    assert run("build") == {name: {"traced": []} for name in families}
    found = run("node")
    print(found)
    assert {
        name: (each["missed"], each["wrong"], each["tried"] > 30) for name, each in found.items()
    } == dict.fromkeys(families, ("", [], True))
