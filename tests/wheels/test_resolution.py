import threading
from dataclasses import replace

import pytest

from support.launching import node
from support.wheelhouse import serve
from torchext.errors import UnsupportedError, UsageError
from torchext.wheels.catalog import PACKAGES, find_package
from torchext.wheels.install import plan_source_build
from torchext.wheels.interpreter import Interpreter
from torchext.wheels.matching import misfit, release_urls
from torchext.wheels.resolve import from_index, from_releases
from torchext.wheels.web import Unreachable

CUDA = Interpreter("/env/python", "3.12", "cp312", "linux_x86_64", "2.12.1+cu130", "13.0", None, True)
ROCM = replace(CUDA, torch="2.12.0a0+git1234", cuda=None, hip="7.2.26015-fc0010cf6a")
FLASH, CONV, MAMBA = PACKAGES.values()
TAGS = "cp312-cp312-linux_x86_64.whl"
EXACT, SHARED = release_urls(FLASH, CUDA, host="")


def test_release_urls_are_spelled_as_the_projects_spell_them():
    assert list(release_urls(CONV, replace(CUDA, torch="2.8.0", cuda="12.6", cxx11_abi=False))) == [
        "https://github.com/Dao-AILab/causal-conv1d/releases/download/v1.6.1.post4/"
        f"causal_conv1d-1.6.1+cu12torch2.8cxx11abiFALSE-{TAGS}"
    ]
    assert next(release_urls(MAMBA, ROCM)).endswith(
        f"v2.3.1/mamba_ssm-2.3.1+hip72torch2.12cxx11abiTRUE-{TAGS}"
    )
    assert next(release_urls(FLASH, ROCM)).endswith(f"flash_attn-2.8.3+rocm72torch2.12cxx11abiTRUE-{TAGS}")


@pytest.mark.parametrize(
    ("interpreter", "expected"),
    [
        (replace(CUDA, torch="2.9.1"), ["2.8.3+cu13torch2.9"]),
        (replace(CUDA, torch="2.10.0"), ["2.8.1+cu13torch2.10"]),
        (replace(CUDA, torch="2.11.0"), ["2.8.3+cu13torch2.11", "2.8.1+cu13torch2.10"]),
        (replace(CUDA, torch="2.13.0"), ["2.8.3+cu13torch2.13"]),
        (ROCM, ["2.8.3+rocm72torch2.12"]),
    ],
)
def test_only_known_abi_windows_are_used(interpreter, expected):
    urls = release_urls(FLASH, interpreter)
    assert [url.partition("flash_attn-")[2].partition("cxx11")[0] for url in urls] == expected


@pytest.mark.parametrize(
    ("name", "interpreter", "reason"),
    [
        (f"+cu13torch2.10cxx11abiTRUE-{TAGS}", CUDA, None),
        ("+cu130torch2.12-cp39-abi3-manylinux_2_28_x86_64.whl", CUDA, None),
        (f"+rocm7.2.torch2.12-{TAGS}", ROCM, None),
        (f"-{TAGS}", ROCM, None),
        (f"+hip72torch2.10cxx11abiTRUE-{TAGS}", ROCM, "for torch 2.10"),
        (f"+cu13torch2.1cxx11abiTRUE-{TAGS}", CUDA, "for torch 2.1,"),
        (f"+cu12torch2.12cxx11abiTRUE-{TAGS}", CUDA, "for cu12, not CUDA 13.0"),
        (f"+cu13torch2.12cxx11abiTRUE-{TAGS}", ROCM, "for cu13, not HIP 7.2"),
        (f"+rocm64torch2.12cxx11abiTRUE-{TAGS}", ROCM, "for rocm64"),
        (f"+cu13torch2.12cxx11abiFALSE-{TAGS}", CUDA, "for the other C++ ABI"),
        ("-cp311-cp311-linux_x86_64.whl", CUDA, "for another Python"),
        ("-cp312-cp312-linux_aarch64.whl", CUDA, "for another platform"),
    ],
)
def test_a_name_says_whether_a_wheel_fits(name, interpreter, reason):
    found = misfit(f"flash_attn-2.8.3{name}", interpreter)
    assert found.startswith(reason) if reason else found is None


def test_a_release_is_found_through_a_redirect_after_a_404():
    with serve({SHARED: "/storage", "/storage": b"wheel"}) as (url, _):
        resolution = from_releases(FLASH, CUDA, 30, host=url)
    assert (resolution.wheel, resolution.rejected) == (url + SHARED, {url + EXACT: "not published"})


def test_404_means_absent():
    with serve({}) as (url, _):
        assert from_releases(FLASH, CUDA, 30, host=url).wheel is None


@pytest.mark.parametrize(("route", "evidence"), [(403, "403"), (503, "503"), (EXACT, "redirects")])
def test_a_refusal_a_failure_or_a_redirect_loop_is_not_absence(route, evidence):
    with serve({EXACT: route}) as (url, _), pytest.raises(Unreachable, match=evidence):
        from_releases(FLASH, CUDA, 30, host=url)


def test_a_silent_or_closed_server_is_unreachable():
    done = threading.Event()
    with serve({EXACT: lambda handler: done.wait(60)}) as (url, _):
        with pytest.raises(Unreachable, match=r"no answer in 0\.2 s"):
            from_releases(FLASH, CUDA, 0.2, host=url)
        done.set()
    with pytest.raises(Unreachable, match="refused"):
        from_releases(FLASH, CUDA, 30, host=url)


def test_a_folder_gives_its_best_wheel_and_a_reason_for_each_other(tmp_path):
    labels = [
        "2.9.0",
        "2.8.4+cu13torch2.10",
        "2.8.3+cu13torch2.12",
        "2.8.2+cu13torch2.12",
        "3.0+cu12torch2.12",
    ]
    for name in [*(f"flash_attn-{label}-{TAGS}" for label in labels), f"other-1-{TAGS}", "notes.whl"]:
        (tmp_path / name).touch()
    resolution = from_index(FLASH, CUDA, 30, str(tmp_path))
    assert resolution.wheel == tmp_path / f"flash_attn-2.8.3+cu13torch2.12-{TAGS}"
    assert sorted(resolution.rejected.values()) == [*["another fits better"] * 3, "for cu12, not CUDA 13.0"]


@pytest.mark.parametrize("page", ["/simple/flash-attn/", "/simple"])
def test_an_index_or_a_page_of_links_is_read(page):
    links = f'<a href="/f/flash_attn-2%2Bcu13-{TAGS}"></a><a data-yanked href="/f/flash_attn-3-{TAGS}"></a>'
    with serve({page: links.encode()}) as (url, _):
        assert from_index(FLASH, CUDA, 30, f"{url}/simple").wheel == f"{url}/f/flash_attn-2%2Bcu13-{TAGS}"


def test_a_wrong_index_is_not_taken_for_an_empty_one(tmp_path):
    with serve({}) as (url, _):
        for index in (url, str(tmp_path / "gone"), "http://[bad"):
            with pytest.raises(UsageError, match="--index"):
                from_index(FLASH, CUDA, 30, index)


def test_credentials_go_to_their_own_server_alone_and_are_never_shown():
    with (
        serve({"/": 403}) as (other, theirs),
        serve({"/flash-attn/": "/b", "/b": f"{other}/"}) as (url, ours),
    ):
        with pytest.raises(Unreachable) as raised:
            from_index(FLASH, CUDA, 30, url.replace("//", "//me:hunter2@"))
        assert [login for _, login in ours + theirs] == ["Basic bWU6aHVudGVyMg=="] * 2 + [None]
    assert "hunter2" not in str(raised.value)


def test_a_source_build_names_the_fleet_in_each_projects_way():
    fleet = "mi250,mi300x,mi300a,rx7900xtx"
    flash, mamba = (plan_source_build(package, ROCM, fleet, node("mi355x")) for package in (FLASH, MAMBA))
    assert flash.environ == {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "GPU_ARCHS": "gfx90a;gfx942;gfx950"}
    assert flash.left_out == ("gfx1100",)
    assert "GPU_ARCHS='gfx90a;gfx942;gfx950' /env/python -m pip install --no-deps" in flash.command(ROCM)
    assert mamba.environ["HIP_ARCHITECTURES"] == "gfx90a,gfx942,gfx1100,gfx950"
    assert plan_source_build(FLASH, ROCM, None, node(GPU_ARCHS="native")).environ["GPU_ARCHS"] == "native"
    assert plan_source_build(CONV, CUDA, fleet, node()).environ == {"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"}
    with pytest.raises(UnsupportedError, match="cannot be built for gfx908"):
        plan_source_build(FLASH, ROCM, "mi100", node())


def test_package_names_are_forgiving():
    assert find_package("Flash_Attn") is FLASH
    with pytest.raises(UsageError, match="did you mean mamba-ssm"):
        find_package("mamba")
