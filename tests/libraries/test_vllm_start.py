"""What spares vLLM work before it loads a model, shown with a small package that passes for it."""

import gc
import importlib.metadata
import shutil
import sys
from types import SimpleNamespace

import pytest

from support import tools
from torchext.hooks import triton_hook
from torchext.libraries.vllm import model_info
from torchext.libraries.vllm.collector import postpone_full_collection
from torchext.lookup.role import Role
from torchext.patching import Patches
from torchext.store import Cache, Store, write_pack
from torchext.store.entry import HELPERS
from torchext.store.writing import merge_packs
from torchext.targets import Software


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """`inspects()` starts it in a new folder with the same files, and says whether it needed a process."""
    site = tmp_path / "site"
    shutil.copytree(tools.TESTS / "support/servers/small/vllm", site / "vllm")
    (site / "vllm/__init__.py").write_text("")
    (site / "used-1.dist-info").mkdir()
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"pytest": ["Used"]})
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: it.plugins)
    monkeypatch.setattr(triton_hook, "active", lambda: it)

    def inspects(*names, role=Role.NODE, prepare=lambda registry: None):
        it.site = it.site.rename(f"{it.site}+")
        with monkeypatch.context() as patches, Patches() as ours:
            patches.syspath_prepend(it.site)
            try:
                prepare(registry := importlib.import_module("vllm.model_executor.models.registry"))
                model_info.serve(ours, role)
                it.info = registry._LazyRegisteredModel(*names).inspect_model_cls()
            finally:
                for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
                    del sys.modules[name]
        return bool(registry.processes)

    it = SimpleNamespace(site=site, store=Store(Cache(tmp_path / "cache")), plugins=[], inspects=inspects)
    return it


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")


def test_a_class_is_inspected_once_wherever_vllm_lies(vllm, monkeypatch):
    assert vllm.inspects()
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "5")
    (vllm.site / "unused-1.dist-info").mkdir()
    append(vllm.site / "vllm/serve.py", "# not imported")
    vllm.plugins = [SimpleNamespace(name=name, module=f"{name}.plugin") for name in ("vllm", "torchext")]
    assert not vllm.inspects()
    assert vars(vllm.info) == {"architecture": "Llama", "methods": ("evs",)}


CHANGES = {
    "the class": lambda site, _: append(site / "vllm/model_executor/models/llama.py", "    methods = ()"),
    "another file": lambda site, _: append(site / "vllm/__init__.py", "# a base, perhaps"),
    "a version": lambda site, _: (site / "used-1.dist-info").rename(site / "used-2.dist-info"),
    "a variable": lambda _, patch: patch.setenv("VLLM_ROCM_USE_AITER", "other"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_is_inspected_again_after_a_change_to(vllm, monkeypatch, change):
    vllm.inspects()
    change(vllm.site, monkeypatch)
    assert [vllm.inspects(), vllm.inspects()] == [True, False]


def test_a_merged_pack_has_an_answer_for_each_target(vllm, tmp_path):
    def on(target):
        def prepare(_):
            importlib.import_module("vllm.platforms.rocm")._GCN_ARCH = target

        return vllm.inspects(prepare=prepare)

    for target in ("gfx90a", "gfx942"):
        vllm.store = Store(cache := Cache(tmp_path / target))
        on(target)
        entries = [(HELPERS, key, cache.get(HELPERS, key)) for key in cache.keys(HELPERS)]
        write_pack(tmp_path / f"{target}.pack", entries, software=Software(), profiles=())
    merge_packs([*tmp_path.glob("*.pack")], tmp_path / "merged")
    vllm.store = Store.open(tmp_path / "merged", tmp_path / "empty")
    assert [on("gfx90a"), on("gfx942:xnack-"), on("gfx950")] == [False, False, True]


def test_what_may_rest_on_anything_is_neither_served_nor_stored(vllm):
    vllm.inspects()
    assert [vllm.inspects("fractions", "Fraction") for _ in range(2)] == [True, True]
    vllm.plugins = [SimpleNamespace(name="mine", module="mine")]
    assert [vllm.inspects(), vllm.inspects()] == [True, True]
    append(vllm.site / "vllm/envs.py", "VLLM_PLUGINS = ['torchext']")
    assert [vllm.inspects(), vllm.inspects()] == [True, False]


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("model_executor/models/registry.py", "own_cache[_LazyRegisteredModel()] = _ModelInfo('Stale', ())"),
        ("model_executor/models/llama.py", "    methods = {'no JSON'}"),
        ("model_executor/models/llama.py", "    methods = ['would come back as a tuple']"),
        ("model_executor/models/llama.py", "__file__ = '/elsewhere/llama.py'"),
        ("platforms/__init__.py", "current_platform.is_rocm = lambda: False"),
        ("platforms/rocm.py", "del _GCN_ARCH"),
    ],
)
def test_vllm_goes_on_and_nothing_is_stored_with(vllm, file, line):
    append(vllm.site / "vllm" / file, line)
    vllm.inspects()
    assert vllm.info.architecture and not any(vllm.store.keys(HELPERS))


def test_the_gate_stores_nothing_and_a_malformed_entry_is_a_miss(vllm):
    assert [vllm.inspects(role=Role.VERIFY), vllm.inspects()] == [True, True]
    [key] = vllm.store.keys(HELPERS)
    vllm.store.cache.put(HELPERS, key, b"[]")
    assert [vllm.inspects(), vllm.inspects()] == [True, False]


POSTPONING = """
import gc
from torchext._autoload import autoload

gc.set_threshold(700, 10, 10)
{}
print(gc.get_threshold())
gc.collect(1)
gc.set_threshold(800)
print(gc.get_threshold())
gc.collect()
print(gc.get_threshold(), gc.callbacks)
"""


@pytest.mark.parametrize(
    ("start", "third"),
    [("autoload(); import vllm", 500), ("import vllm; autoload()", 500), ("autoload()", 10)],
)
def test_only_the_first_full_collection_waits_and_only_in_vllm(tmp_path, start, third):
    (tmp_path / "vllm.py").touch()
    done = tools.python("-c", POSTPONING.format(start), env={"TORCHEXT_ENABLE": "1"}, cwd=tmp_path)
    assert done.stdout.splitlines() == [f"(700, 10, {third})", f"(800, 10, {third})", "(800, 10, 10) []"]


def test_a_programs_own_threshold_and_callbacks_are_kept(monkeypatch):
    monkeypatch.setattr(gc, "callbacks", callbacks := [])
    before = gc.get_threshold()
    try:
        postpone_full_collection()
        gc.set_threshold(700, 10, 7)
        callbacks.append(print)
        callbacks[0]("start", {"generation": 2})
        assert (gc.get_threshold(), len(callbacks)) == ((700, 10, 7), 2)
    finally:
        gc.set_threshold(*before)


LOADING = """
import contextlib, gc, sys, types, weakref
from torchext.libraries.vllm import collector
from torchext.patching import Patches

class Worker:
    def __init__(self):
        self.cycle = self

    def load_model(self, garbage):
        new = weakref.ref(Worker())
        gc.collect()
        print(garbage(), new(), gc.get_freeze_count() > 1000)
        raise MemoryError

sys.modules["vllm.v1.worker.gpu_worker"] = types.SimpleNamespace(Worker=Worker)
collector.patch(Patches())
for _ in range(2):
    with contextlib.suppress(MemoryError):
        Worker().load_model(weakref.ref(Worker()))
    print(gc.get_freeze_count() > 1000)
    gc.freeze()
"""


def test_loading_a_model_collects_all_garbage_and_leaves_frozen_only_what_the_program_froze():
    lines = tools.python("-c", LOADING).stdout.splitlines()
    assert lines == ["None None True", "False", "None None True", "True"]
