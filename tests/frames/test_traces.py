"""What the hook does around a trace that Dynamo makes as usual."""

import gc
import weakref

import pytest
import torch

from support.frames import LITE, imported, needs_frames, serving
from torchext import stats
from torchext.hooks import dynamo, traces
from torchext.job.stats import Stats
from torchext.lookup.role import Role
from torchext.patching import Patches
from torchext.store import Store

PROGRAM = "def built(x): return x.sin()\ndef other(x): return x.sin()"


@pytest.fixture
def thresholds():
    before, torchs = gc.get_threshold(), "gc_gen2_threshold_during_compile"  # which puts back all three
    with torch._dynamo.config.patch({torchs: None} if hasattr(torch._dynamo.config, torchs) else {}):
        yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(
    ("before", "changed", "during"),
    [(500, None, 200_000), (500, 9, 200_000), (0, None, 0), (10**6, None, 10**6)],
)
def test_the_collector_is_left_as_the_program_set_it(thresholds, before, changed, during):
    def backend(*_):
        seen.append(gc.get_threshold()[0])
        if changed:
            gc.set_threshold(changed)
        raise ValueError

    seen = []
    gc.set_threshold(before, 7)
    torch.compiler.reset()
    with Patches() as patches, pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        traces.collect_seldom(patches)
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert (seen, gc.get_threshold()[:2]) == ([during], (changed or before, 7))


@needs_frames
def test_a_trace_is_needless_if_its_frame_is_stored_and_nothing_is_compiled(tmp_path, monkeypatch):
    def seconds(role, name, size=4):
        store, before = Store.open([], tmp_path), stats().skippable_seconds
        with imported(program=PROGRAM) as program, serving(store, role) as seen, Patches() as patches:
            traces.count_needless(patches, store)
            torch.compile(getattr(program, name), backend=seen.backend, options=LITE)(torch.ones(size))
        return stats().skippable_seconds - before

    assert seconds(Role.BUILD, "built") == 0
    monkeypatch.setattr(dynamo, "patch", lambda *_: None)  # as without the flag
    assert seconds(Role.NODE, "built") > 0
    assert seconds(Role.NODE, "built", size=5) == 0
    assert seconds(Role.NODE, "other") == 0  # though its graph hits


def test_ranks_trace_side_by_side_so_the_summary_has_the_longest():
    events = [("traced", "1", "2.1"), ("traced", "1", "2.1"), ("traced", "2", "3")]
    assert Stats.of(events).summary().endswith("; --skip-tracing would have saved about 4 s")
    assert "--skip-tracing" not in Stats.of([("traced", "1", "0.2")]).summary()


@needs_frames
@pytest.mark.parametrize("has_flag", [False, True])
def test_a_graph_that_was_compiled_does_not_keep_its_first_input(tmp_path, monkeypatch, has_flag):
    if not has_flag:
        monkeypatch.setattr(dynamo, "patch", lambda *_: None)
    with imported(program=PROGRAM) as program, serving(Store.open([], tmp_path), Role.NODE) as seen:
        call = torch.compile(program.built, backend=seen.backend, options=LITE)
        first = weakref.ref(x := torch.ones(4, requires_grad=True))
        call(x).sum().backward()
        del x
        gc.collect()
        assert first() is None
