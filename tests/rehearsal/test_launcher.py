from functools import partial

import pytest

from support import virtual_jobs
from support.virtual_jobs import run_on_gpus
from torchext.errors import BuildError, UnsupportedError, UsageError
from torchext.targets import parse_archs

BOTH = parse_archs("mi250,mi300x")


def converse(**options):
    messages = []
    results = run_on_gpus(
        BOTH,
        partial(virtual_jobs.converse, 3),
        label="a model",
        on_message=lambda profile, message: type(message) is int and messages.append((profile.name, message)),
        **options,
    )
    return results, messages


def test_each_call_sees_its_own_gpu(capfd):
    units, messages = converse(parallel=1)
    assert units == [104, 304]
    assert messages == [(name, number) for name in ("mi250", "mi300x") for number in range(3)]
    assert capfd.readouterr() == ("", "")


def misbehave(how, profiles=BOTH, **options):
    run_on_gpus(profiles, partial(virtual_jobs.misbehave, how), label="model.py:make", parallel=2, **options)


def test_a_crash_names_the_model_and_the_profile_and_stops_the_other_workers():
    with pytest.raises(BuildError) as raised:
        misbehave("crash")
    assert (
        raised.value.message
        == "model.py:make on the virtual mi300x was killed by signal 11 (Segmentation fault)"
    )
    assert "its last words" in raised.value.evidence
    assert any("in misbehave" in line for line in raised.value.evidence)


def test_a_hang_shows_where_the_worker_is():
    with pytest.raises(
        BuildError, match=r"model.py:make on the virtual mi300x hung \(no progress for \d+ s\)"
    ) as raised:
        misbehave("hang", BOTH[1:], seconds=3)
    assert any("in misbehave" in line for line in raised.value.evidence)


def test_a_worker_that_computes_gets_more_time_but_not_for_ever():
    with pytest.raises(BuildError, match=r"hung \(no progress for 4 s\)"):
        misbehave("spin", BOTH[1:], seconds=0.5)


def test_a_jobs_own_error_keeps_its_kind_and_wording():
    with pytest.raises(UsageError) as raised:
        misbehave("refuse")
    assert str(raised.value) == "the job's own error\n  its evidence\n  hint: its hint"


def test_a_failed_start_names_the_model_and_the_profile(tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("import a_module_that_is_not_there")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnsupportedError, match=r"virtual mi300x for model\.py:make") as raised:
        misbehave("crash", BOTH[1:])
    assert "a_module_that_is_not_there" in raised.value.evidence[0]
