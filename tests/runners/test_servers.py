import os
import subprocess
import sys
import types
from importlib.metadata import entry_points

import pytest

from support.launching import document, node, torchext, write_program
from torchext import _autoload, runners
from torchext.runners import Request, System, inference
from torchext.runners.inference import Installation, Sglang, Vllm

AITER = "VLLM_ROCM_USE_AITER"
PARTS = {f"{AITER}_{part}" for part in ("MOE", "MHA", "RMSNORM", "LINEAR")}


def plan_for(system, server=Vllm, aiter=True):
    return server().plan(Request(("serve", "m")), system, Installation("/bin/server", True, aiter))


@pytest.mark.parametrize(
    ("gpu", "count", "aiter", "channels"),
    [
        ("mi250", 8, "0", None),
        ("mi300x", 1, "1", None),
        ("mi300x", 8, "1", "112"),
        ("mi325x", 2, "1", "112"),
        ("mi300a", 4, "1", None),
        ("mi355x", 8, "1", None),
        ("rx7900xtx", 2, "0", None),
        (None, 0, None, None),
    ],
)
def test_settings_follow_the_gpu_and_the_count(gpu, count, aiter, channels):
    environ = plan_for(node(gpu, count)).environ
    assert (environ.get(AITER), environ.get("NCCL_MIN_NCHANNELS")) == (aiter, channels)
    assert {environ.get(part) for part in PARTS} == {"1" if aiter == "1" else None}
    assert environ.get("AITER_ENABLE_VSKIP") == ("0" if aiter == "1" else None)
    assert plan_for(node(gpu, count), Sglang).environ.get("SGLANG_USE_AITER") == aiter


def test_aiter_stays_off_where_it_is_not_installed_or_one_gpu_cannot_use_it():
    plan = plan_for(node("mi300x"), aiter=False)
    assert (plan.environ[AITER], plan.lacking) == ("0", [])
    assert "not installed" in plan.variables[AITER].reason
    assert plan_for(System(node("mi300x").found + node("mi250").found)).environ[AITER] == "0"


def test_what_the_user_set_wins():
    theirs = {f"{AITER}_MOE": "0", "AITER_ENABLE_VSKIP": "1", "NCCL_MIN_NCHANNELS": "16"}
    plan = plan_for(node("mi300x", **theirs))
    assert theirs.items() <= plan.environ.items()
    assert "NCCL_MIN_NCHANNELS=16\n    yours, in place of 112" in str(plan)
    assert not PARTS & plan_for(node("mi300x", **{AITER: "False"})).environ.keys()
    assert "NCCL_MIN_NCHANNELS" not in plan_for(node("mi300x", NCCL_MAX_NCHANNELS="4")).environ


def test_aiter_forced_on_an_unsupported_gpu_draws_a_warning():
    plan = plan_for(node("mi250", **{AITER: "1"}))
    assert plan.environ[AITER] == "1"
    assert "not 8 x mi250" in plan.warnings[0]


def test_lists_of_the_users_are_kept():
    prefixes = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    plan = plan_for(node(VLLM_PLUGINS="other", **{prefixes: "MINE_, AITER_"}))
    assert plan.environ[prefixes] == "MINE_,AITER_,TORCHEXT_"
    assert "VLLM_PLUGINS" not in plan.environ
    assert "VLLM_PLUGINS leaves out torchext" in plan.warnings[0]


def test_a_dry_run_shows_another_nodes_plan_and_what_this_one_lacks():
    system = System(named=node("mi300x").found)
    plan = Vllm().plan(Request(("serve", "m")), system, Installation(None, False, False))
    assert plan.environ[AITER] == "1"
    assert [lack.what for lack in plan.lacking] == ["the aiter package", "the vllm program"]
    shown = document(torchext("run", "vllm", "--arch", "mi355x", "--dry-run", "--json", "--", "serve", "m"))
    assert shown["plan"]["gpus"] == [{"name": "mi355x", "target": "gfx950"}] * 8
    assert shown["plan"]["command"][1:] == ["serve", "m"]


def test_the_server_is_started_with_its_arguments(tmp_path):
    write_program(tmp_path / "vllm", 'echo "$TORCHEXT_ENABLE $*"; exit 5')
    environ = {**os.environ, "PATH": str(tmp_path)}
    finished = torchext("run", "vllm", "--", "serve", "m", "--json", env=environ)
    assert (finished.returncode, finished.stdout) == (5, "1 serve m --json\n")


@pytest.fixture
def on_mi300x(monkeypatch, restored_environ):
    monkeypatch.setattr(inference, "detect", lambda: System(node("mi300x").found, environ=dict(os.environ)))
    monkeypatch.setattr(_autoload, "autoload", lambda: None)  # the hook would stay on for other tests


def test_apply_sets_what_status_advises(on_mi300x):
    assert {"TORCHEXT_ENABLE", "NCCL_MIN_NCHANNELS", AITER} <= set(runners.status().differing)
    os.environ["NCCL_MIN_NCHANNELS"] = "16"
    runners.apply(strict=True)
    assert (os.environ["TORCHEXT_STRICT"], os.environ["NCCL_MIN_NCHANNELS"]) == ("1", "16")
    assert runners.status().differing == ["NCCL_MIN_NCHANNELS"]


def test_apply_warns_once_vllm_is_imported(on_mi300x, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    with pytest.warns(UserWarning, match="vllm is already imported"):
        runners.apply()


def test_status_finds_rocm(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "package_root", lambda name: None)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert not runners.status().rocm
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so.7").touch()
    assert runners.status().rocm


def test_apply_and_status_import_neither_torch_nor_triton():
    script = (
        "import sys; from torchext import runners; runners.apply(); runners.status('sglang');"
        "print([name for name in ('torch', 'triton') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_the_plugin_is_registered(group):
    assert entry_points(group=group)["torchext"].load() is _autoload.autoload
