import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchext.errors import UsageError
from torchext.targets import (
    PROFILES,
    Software,
    choose_fleet,
    named_fleet,
    parse_archs,
    profile_of_device,
    read_profile,
    targets_of,
    write_profile,
)


def names(profiles):
    return [profile.name for profile in profiles]


@pytest.mark.parametrize(
    "typed",
    [
        "mi250,mi300x",
        "MI250; MI300X",
        " gfx90a  gfx942\n",
        "mi250,,mi300x,mi250,",
        "gfx90a:xnack-,GFX942:sramecc+:xnack-",
        "MI-250, mi_300",
        "['mi250', \"mi300x\"]",
        ["mi250", "gfx942, mi300x"],
        ("mi250", PROFILES["mi300x"]),
    ],
)
def test_a_list_means_the_same_however_it_is_typed(typed):
    assert names(parse_archs(typed)) == ["mi250", "mi300x"]


@pytest.mark.parametrize(
    ("name", "target", "units", "lds"),
    [
        ("mi210", "gfx90a", 104, 64),
        ("mi250x", "gfx90a", 110, 64),
        ("mi325x", "gfx942", 304, 64),
        ("mi300a", "gfx942", 228, 64),
        ("mi308x", "gfx942", 80, 64),
        ("mi350x", "gfx950", 256, 160),
        ("gfx950", "gfx950", 256, 160),
        ("gfx908", "gfx908", 120, 64),
    ],
)
def test_gpus_have_their_published_properties(name, target, units, lds):
    [profile] = parse_archs(name)
    assert (profile.target, profile.compute_units, profile.lds, profile.wave_size) == (
        target,
        units,
        lds << 10,
        64,
    )


@pytest.mark.parametrize(
    ("name", "reported"),
    [
        ("mi100", ("gfx908", 120, 65536, 2560)),
        ("mi250", ("gfx90a", 104, 131072, 2048)),
        ("MI300X_CPX", ("gfx942", 38, 131072, 2048)),
        ("mi300x-spx", ("gfx942", 304, 131072, 2048)),
        ("gfx1101", ("gfx1101", 30, 196608, 2048)),
        ("gfx1150", ("gfx1150", 8, 131072, 2048)),
        ("gfx1151", ("gfx1151", 20, 196608, 2048)),
        ("gfx1200", ("gfx1200", 16, 196608, 2048)),
        ("gfx1250", ("gfx1250", 256, 131072, 2048)),
    ],
)
def test_gpus_have_the_units_registers_and_threads_that_hip_reports(name, reported):
    [profile] = parse_archs(name)
    assert (profile.target, profile.compute_units, profile.registers, profile.threads_per_unit) == reported


def test_profiles_of_one_target_stay_apart():
    profiles = parse_archs("mi300x,mi300a,gfx1100")
    assert (len(profiles), targets_of(profiles)) == (3, ("gfx942", "gfx1100"))
    assert profiles[2].wave_size == 32


@pytest.mark.parametrize(
    ("typo", "meant"), [("gfx924", "gfx942"), ("mi30x", "mi300x"), ("gfx9500", "gfx950")]
)
def test_a_typo_is_refused_with_the_nearest_name(typo, meant):
    with pytest.raises(UsageError, match=f"did you mean ({meant})"):
        parse_archs(f"mi250,{typo}")


@pytest.mark.parametrize(
    "other",
    ["gfx906", "gfx941", "gfx1030", "gfx1102", "gfx9-4-generic", "mi50", "mi430x", "rx7900xt", "a100"],
)
def test_another_processor_is_no_spelling_fix(other):
    with pytest.raises(UsageError, match="--write-profile") as raised:
        parse_archs(other)
    assert "did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    "bad", ["", " , ;", [], "gfx942:xnack", "gfx942:xnack+:xnack-", "gfx1100:xnack+", 942]
)
def test_lists_that_name_nothing_real_are_refused(bad):
    with pytest.raises(UsageError):
        parse_archs(bad)


@given(st.text(max_size=30))
def test_any_text_gives_profiles_or_a_usage_error(text):
    try:
        assert set(parse_archs(text)) <= set(PROFILES.values())
    except UsageError as error:
        assert error.message


@pytest.mark.parametrize("twins", ["mi250,mi210", "mi300x,mi325x", "mi355x,mi350x"])
def test_twins_stay_apart_and_share_their_keys(twins):
    first, second = parse_archs(twins)
    assert first.identity == second.identity
    called = (
        "AMD Radeon Graphics",
        f"AMD Instinct {first.name.upper()}",
        f"AMD Instinct {second.name.upper()} VF",
    )
    assert [profile_of_device(first.target, first.compute_units, name) for name in called] == [
        first,
        first,
        second,
    ]


def test_sources_are_taken_in_order(monkeypatch):
    inherited = [("config", list), ("torch", lambda: ["gfx908"])]
    assert names(choose_fleet()) == ["mi250", "mi300x"]
    assert names(choose_fleet(inherited=inherited)) == ["mi100"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx950")
    assert names(choose_fleet(inherited=inherited)) == ["mi355x"]
    assert named_fleet() == ()
    monkeypatch.setenv("TORCHEXT_ARCHS", "mi300a")
    assert names(choose_fleet(inherited=inherited)) == ["mi300a"]
    assert names(choose_fleet("mi250", local=parse_archs("mi308x,mi250"))) == ["mi250", "mi308x"]


def test_unknown_names_are_skipped_only_in_inherited_lists(monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a;gfx1030;gfx1102")
    with pytest.warns(UserWarning, match="gfx1030, gfx1102, named in PYTORCH_ROCM_ARCH"):
        assert names(choose_fleet()) == ["mi250"]
    monkeypatch.setenv("TORCHEXT_ARCHS", "gfx90a;gfx1030")
    with pytest.raises(UsageError, match="TORCHEXT_ARCHS: unknown architecture 'gfx1030'"):
        choose_fleet()


def test_a_device_takes_the_name_of_the_gpu_that_it_equals():
    assert profile_of_device("gfx942:sramecc+:xnack-", 228).name == "mi300a"
    assert profile_of_device("gfx942", 38).name == "mi300x-cpx"
    assert profile_of_device("gfx942", 20).name == "gfx942-20cu"


@pytest.mark.parametrize("registers", [65536, 131072])
def test_either_figure_for_registers_is_the_same_gpu(registers):
    found = profile_of_device("gfx942", 304, registers=registers)
    assert (found, found.name, found.identity) == (PROFILES["mi300x"], "mi300x", PROFILES["mi300x"].identity)
    assert found.registers == registers


def test_a_bare_target_stands_for_the_nodes_own_gpu_where_asked():
    own = parse_archs("mi250x")
    assert names(choose_fleet("gfx90a,gfx942,mi250", own=own)) == ["mi250x", "mi300x", "mi250"]


@pytest.fixture
def node_file(tmp_path):
    profile = replace(profile_of_device("gfx942", 38), software=Software(torch="2.14.1+rocm7.2"))
    write_profile(profile, tmp_path / "My Node.json")
    return profile, tmp_path / "My Node.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_file_is_an_architecture_however_it_was_saved(node_file, encoding):
    profile, path = node_file
    path.write_bytes(
        path.read_text()
        .replace("\n", "\r\n")
        .replace("gfx942", "GFX942")
        .replace(": 38", ": 38.0")
        .encode(encoding)
    )
    _, read = parse_archs(f"mi250, {path}")
    assert (read, read.name, read.software) == (profile, profile.name, profile.software)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"compute_unit": 1}, "did you mean compute_units"),
        ({"compute_units": 0}, "not a positive whole number"),
        ({"lds": "64 KiB"}, "not a positive whole number"),
        ({"format": 2}, "its format is 2"),
        ({"target": "sm_90"}, "is not an AMD processor"),
        ({"target": "gfx1030"}, "gfx1030 has 32"),
        ({"wave_size": 32}, "gfx942 has 64"),
        ({"name": "../x"}, "the name"),
        ({"name": None}, "the name"),
    ],
)
def test_a_wrong_profile_file_names_its_fault(node_file, change, complaint):
    _, path = node_file
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(UsageError, match=complaint):
        read_profile(path)
