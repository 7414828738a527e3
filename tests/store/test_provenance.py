"""What `verify` concludes from a pack's record of its builds."""

from dataclasses import replace

import pytest

from torchext.building.sources import contribution_of
from torchext.store import Pack, write_pack
from torchext.store.provenance import MODEL, RECORDING, Contribution, listing
from torchext.store.verification import verify_pack
from torchext.store.writing import merge_packs
from torchext.targets import PROFILES, Software
from torchext.workloads import SourceOptions, parse_source

MI250, MI300X = PROFILES["mi250"], PROFILES["mi300x"]


def model(profile, source="a.py:make", *flags, **more):
    return replace(Contribution(MODEL, source, flags, profile.identity, "1f", "2e"), **more)


def recording(profile, graphs=""):
    return Contribution(RECORDING, profile=profile.identity, graphs=graphs, kernels="2e")


@pytest.fixture
def verdict(tmp_path):
    def of(*made):
        """Of the packs that each of these builds wrote, merged."""
        paths = [tmp_path / f"{number}.pack" for number in range(len(made))]
        for path, each in zip(paths, made, strict=True):
            profiles = [profile for profile in (MI250, MI300X) if profile.identity == each.profile]
            shard = each.shards[0] if each.shards else None
            write_pack(path, [], software=Software(), profiles=profiles, shard=shard, contributions=[each])
        merge_packs(paths, tmp_path / "all.pack")
        found = verify_pack(Pack(tmp_path / "all.pack"))
        return "\n".join(found.problems), "\n".join(found.notes)

    return of


def test_a_profile_that_lacks_one_of_the_others_sources_fails(verdict):
    problems, _ = verdict(model(MI250), model(MI300X), model(MI300X, "a.py:make", "--train"))
    assert problems.startswith(
        "mi250 lacks the graphs of a.py:make --train; `torchext build a.py:make --train"
    )


def test_a_model_of_its_own_for_each_gpu_passes_and_is_named(verdict):
    problems, notes = verdict(model(MI250, "bf16.py:make"), model(MI300X, "fp8.py:make"))
    assert problems == ""
    assert "mi250 lacks the graphs of fp8.py:make" in notes


def test_a_recording_that_was_built_for_another_gpu_passes_with_kernels_only(verdict):
    problems, notes = verdict(recording(MI300X, "1f"), recording(MI250))
    assert problems == ""
    assert "mi250 gets kernels only" in notes


def test_a_graph_that_the_build_could_not_store_fails_until_a_node_has_recorded_some(verdict):
    assert "1 graph(s) that could not be stored for mi250" in verdict(model(MI250, unstored=1))[0]
    assert verdict(model(MI250, unstored=1), recording(MI250, "3d"))[0] == ""


def test_a_graph_that_must_be_timed_names_its_cure_and_is_forgotten_once_that_has_run(verdict):
    timed = model(MI250, unstored=1, untuned=1)
    assert "`torchext run --tune --pack" in verdict(timed)[0]
    assert "graph(s)" not in "".join(verdict(timed, recording(MI250, "3d")))


@pytest.mark.parametrize("other", [{}, {"source": "b.py:make"}, {"flags": ("--train",)}, {"kernels": "4c"}])
def test_only_the_shards_of_one_build_make_it_whole(verdict, other):
    problems, _ = verdict(model(MI250, shards=((0, 2),)), replace(model(MI250, shards=((1, 2),)), **other))
    assert ("has only shard 0/2 of a.py:make" in problems) if other else problems == ""


def make():
    pass


def test_the_record_holds_the_flags_and_no_secret_address_or_path_that_was_not_typed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    options = {"upload_token": "swordfish", "url": "https://me:swordfish@example.org/a", "pass": make, "n": 2}
    source = parse_source(make, SourceOptions.parse(train=True, autocast="bf16", options=options))
    source = replace(source, kind="file", location=__file__, is_typed=False)
    assert contribution_of(source).label == (
        "test_provenance.py:make --train --autocast bfloat16 --option=n=2 '--option=pass=<function>' "
        "'--option=upload_token=***' '--option=url=https://***@example.org/a'"
    )


def test_lists_of_kernels_give_way_before_the_manifest_is_too_long(verdict):
    kernels = listing(f"{number:064x}" for number in range(150_000))
    shards = [model(MI250, kernels=kernels, shards=((index, 2),)) for index in range(2)]
    assert verdict(*shards, model(MI300X, kernels=kernels)) == ("", "")
