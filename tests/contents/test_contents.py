"""`inspect` and `pack diff`, on packs that are written here. `tests/cli/test_like.py` has built ones."""

import json
import pickle
from dataclasses import replace

import pytest

from support import tools
from support.stores import BUILDS, FIXTURES, cli, flip, kernel, key
from torchext.bundle import Bundle
from torchext.cli.main import main
from torchext.keys.key import Input, Key
from torchext.store import write_pack
from torchext.store.provenance import COMMAND, Contribution
from torchext.targets import PROFILES

MI250, MI300X = PROFILES["mi250"], PROFILES["mi300x"]


def graph(rows=8, profile=MI300X, stage="graph", name="forward (a.py:3)", grad=True, body=b"", **head):
    inputs = [
        Input("L['x']", "bfloat16", f"[{rows}, 64]", "requires_grad=False"),
        Input("L['self']._parameters['weight']", "float32", "[64]", "requires_grad=True"),
    ]
    options = {"grad_enabled": str(grad)}
    made = Key("f" * 16, "m", str(rows), profile.identity, {}, options, profile.name, inputs, stage)
    head = {"format": 1, "key": made.to_json(), "guards": None, "needs": {}, "name": name, **head}
    form = "frames" if stage == "frame" else "graphs"
    return f"{form}/{profile.target}", made.digest, json.dumps(head).encode() + b"\n" + body


def config(name, block=64, spills=0, lds=0, version=1):
    """A kernel's entry and its recipe."""
    bundle = Bundle.from_bytes(kernel(name, "gfx942"))
    [old] = bundle.slices
    code = old.code.replace(b".vgpr_spill_count\0", b".vgpr_spill_count" + bytes([spills]))
    made = replace(bundle, slices=(replace(old, code=code, launch=replace(old.launch, lds=lds)),))
    recipe = json.dumps({"identity": {"specialisation": {"BLOCK": str(block)}}}).encode()
    return [
        (kind, key([name, block, version]), data)
        for kind, data in [("kernels", made.to_bytes()), ("recipes", recipe)]
    ]


@pytest.fixture
def pack(tmp_path):
    def write(*entries, profiles=(MI300X,), source="python a.py", software=BUILDS, **more):
        made = [
            Contribution(COMMAND, source, ("--steps", "3"), each.identity, peak_memory=3 << 30)
            for each in profiles
        ]
        path = tmp_path / f"{len([*tmp_path.glob('*.pack')])}.pack"
        write_pack(path, entries, software=software, profiles=profiles, contributions=made, **more)
        return path

    return write


@pytest.fixture
def text(capsys):
    def of(*arguments):
        capsys.readouterr()
        return main([*map(str, arguments)]), capsys.readouterr().out.splitlines()

    return of


def test_inspect_starts_with_what_a_pack_is_for(pack, text, capsys):
    timed = [("tuning/gfx942", key(n), json.dumps(n).encode()) for n in ({"XBLOCK": 1}, 2, True)]
    evaluation = graph(4, grad=False, untimed={"1f": "padding"})
    entries = [graph(), evaluation, graph(stage="frame"), *timed, *config("a", spills=2), *config("a", 128)]
    path = pack(*entries, profiles=(MI250, MI300X))
    assert text("inspect", path)[1][1:] == [
        "  sources     --steps 3 -- python a.py",
        "  built for   mi250, mi300x",
        f"  built with  torch 2.14.1, triton {BUILDS.triton}, python {BUILDS.python}, hip 7.2",
        "",
        "mi250 (gfx90a)",
        "  graphs      none, so its nodes run Inductor",
        "  frames      none",
        "  winners     none; `torchext run --tune` finds them",
        "  memory      3.0 GiB forecast",
        "  kernels     0 in 0 configs, of which 0 spill",
        "",
        "mi300x (gfx942)",
        "  graphs      forward (a.py:3), inference: x bfloat16[4, 64], 1 float32 weight; "
        "1 decision(s) not timed",
        "              forward (a.py:3), training: x bfloat16[8, 64], 1 float32 weight",
        "  frames      1 of forward (a.py:3)",
        "  winners     2 kernel configs, 1 paddings",
        "  memory      3.0 GiB forecast",
        "  kernels     1 in 2 configs, of which 1 spill",
        "",
        "--kernel '*' lists each kernel's registers, spills and occupancy.",
    ]
    assert "VGPRs" in text("inspect", path, "--kernel", "*")[1][2]
    report = cli(capsys, "inspect", path)[1]
    assert {"path", "type", "bytes", "manifest", "entries", "kernels", "damaged"} < report.keys()
    assert report["sources"][0]["peak_memory"] == {"mi250": 3 << 30, "mi300x": 3 << 30}
    assert [each["training"] for each in report["profiles"][1]["graphs"]] == [False, True]


def test_a_pack_of_the_first_release_says_what_it_does_not_know(text):
    code, lines = text("inspect", FIXTURES / "v1.pack")
    assert (code, lines[1]) == (0, "  sources     not recorded")
    assert any("VGPRs" in line for line in lines)  # without graphs, its kernels are what it is for


def test_packs_that_differ_only_in_how_long_they_took_are_the_same(pack, text):
    assert text("pack", "diff", pack(graph(body=b"1 s")), pack(graph(name="f (a.py:9)", body=b"2 s"))) == (
        0,
        [],
    )


def test_diff_names_what_came_went_and_changed(pack, text):
    old = pack(
        graph(),
        graph(2, name="old (a.py:7)", stage="backward"),
        *config("add_0"),
        *config("gone"),
        *config("norm_1", 64),
        *config("norm_1", 128, spills=3),
    )
    new = pack(
        graph(16, name="forward (a.py:5)"),
        graph(16, MI250),
        *config("add_0"),
        *config("fresh", spills=1),
        *config("norm_2", 64, spills=4, lds=65536),
        *config("norm_2", 128),
        ("tuning/gfx942", key(0), b"1"),
        profiles=(MI250, MI300X),
        source="python b.py",
        software=replace(BUILDS, torch="2.15.0"),
    )
    code, lines = text("pack", "diff", old, new)
    assert (code, lines[2:]) == (
        1,
        [
            "builds",
            "  ~ torch: version 2.14.1 -> 2.15.0",
            "profiles",
            "  + mi250",
            "sources",
            "  + --steps 3 -- python b.py (for mi250, mi300x)",
            "  - --steps 3 -- python a.py (for mi300x)",
            "graphs for mi250: 1 came",
            "graphs for mi300x: 1 went, 1 changed",
            "  ~ forward (a.py:5), training: x bfloat16[16, 64], 1 float32 weight",
            "      L['x'] is [16, 64] here, and was [8, 64]",
            "  - old (a.py:7), training, lowered backward: x bfloat16[2, 64], 1 float32 weight",
            "kernel configs for gfx942: 1 came, 1 went, 2 changed, 1 with more spills, "
            "1 with fewer spills, 1 with lower occupancy",
            "  + fresh: spills 1",
            "  - gone",
            "  ~ norm_2: spills 0 -> 4, occupancy 8 -> 1",
            "  ~ norm_2: spills 3 -> 0",
            "recipes: 3 came, 3 went",
            "tuning for gfx942: 1 came",
        ],
    )


def test_a_new_key_for_each_kernel_makes_up_no_change_in_spills(pack, capsys):
    old, new = (
        pack(*(entry for n in range(6) for entry in config("sum", spills=n, version=(version, n))))
        for version in (1, 2)
    )
    changes = [
        each for each in cli(capsys, "pack", "diff", old, new)[1]["changes"] if each["section"] == "kernels"
    ]
    assert [(each["change"], each["detail"]) for each in changes] == [("changed", "")] * 6


def test_a_pack_that_is_not_whole_differs_from_one_that_is(pack, text):
    assert text("pack", "diff", pack(shard=(0, 2)), pack())[1][2:] == [
        "profiles",
        "  ~ mi300x: shards 0/2 -> all",
    ]


def test_trouble_exits_with_2(pack, tmp_path, capsys):
    sound, damaged = pack(graph()), pack(graph())
    flip(damaged, 200)
    for other in (damaged, tmp_path / "absent", tmp_path, "htp://127.0.0.1/a.pack"):
        code, report = cli(capsys, "pack", "diff", sound, other)
        assert (code, [*report]) == (2, ["error"])


def test_nothing_is_run_and_no_name_drives_the_terminal(pack, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    forged = "f\n+++ forged \x1b[2J"
    odd = [("graphs/gfx942", key(n), data) for n, data in enumerate([b"[]", b'{"key": 1}', b"\xff"])]
    old, new = (
        pack(graph(), *odd),
        pack(graph(9, name=forged, body=pickle.dumps(Trap())), *config(forged[2:]), source=forged),
    )
    program = f"""if True:
        import sys
        from torchext.cli.main import main
        packs = ["{old}", "{new}"]
        codes = [*(main(["inspect", each]) for each in packs), main(["pack", "diff", *packs])]
        print(codes, "torch" in sys.modules)
    """
    shown = tools.python("-c", program).stdout
    assert shown.endswith("[0, 0, 1] False\n")
    assert "3 graphs or frames are in another format" in shown
    assert ("\x1b" in shown, "\n+++ forged" in shown, (tmp_path / "sprung").exists()) == (False, False, False)
