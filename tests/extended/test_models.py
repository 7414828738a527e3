"""Models that take minutes to prebuild."""

import json
from functools import partial

import pytest

import torchext
from support.prebuilding import MODELS, SMALL, build_and_start, names
from support.virtual_jobs import peak_memory, run_cases
from torchext.building.commands import call_with_the_backend
from torchext.building.session import BuildSession
from torchext.building.tracing import trace
from torchext.building.verify import start_from
from torchext.bundle import Bundle
from torchext.job.stats import Stats
from torchext.rehearsal.command import Call
from torchext.sandbox.access import Access
from torchext.store import Store, open_pack
from torchext.targets import parse_archs
from torchext.workloads import SourceOptions, parse_source


def test_a_graph_that_recomputes_random_numbers_is_prebuilt(tmp_path):
    assert build_and_start(f"{MODELS}:checkpointed", "mi300x", tmp_path, train=True).notes == ()


def test_flex_attention_is_prebuilt_forward_and_backward(tmp_path):
    report = build_and_start(f"{MODELS}:flex", "mi300x", tmp_path, train=True)
    assert len({name for name in names(report) if name.startswith("triton_tem_")}) == 2


def test_each_gpu_gets_the_fp8_type_that_the_model_picks_for_it(tmp_path):
    report = build_and_start(f"{MODELS}:fp8", "mi300x,mi355x", tmp_path)
    pack = open_pack(report.output)
    bundles = [Bundle.from_bytes(pack.get("kernels", kernel.key)) for kernel in report.kernels]
    types = {(b.targets, kind.split(":")[0]) for b in bundles for _, kind in b.signature if "fp8" in kind}
    assert types == {(("gfx942",), "*fp8e4b8"), (("gfx950",), "*fp8e4nv")}


def test_max_autotune_prebuilds_the_templates_and_leaves_the_choice_to_the_node(tmp_path):
    source = f"{MODELS}:product"
    report = torchext.prebuild(
        source, "mi300x", tmp_path / "model.pack", codegen="triton", mode="max-autotune"
    )
    assert names(report).count("triton_mm") > 1
    assert report.graphs == 0
    assert any("chosen by timing" in note for note in report.notes)

    parsed = parse_source(source, SourceOptions(mode="max-autotune"))
    (start,) = start_from(open_pack(report.output), parsed, parse_archs("mi300x"))
    assert [miss.kind for miss in start.stats.details] == ["graph"]


def test_generate_on_a_node_finds_its_prefill_and_decode_graphs(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, "model_type": "llama"}))
    pack = tmp_path / "model.pack"
    torchext.prebuild(f"hf:{tmp_path}", "mi300x", pack, codegen="triton", decode=32, seq_lens=8)
    case = "support.virtual_jobs:generate_as_documented", (str(tmp_path), str(pack))
    stats = run_cases({"node": case}, env={"TORCHEXT_CACHE_DIR": str(tmp_path / "empty")})["node"]
    assert isinstance(stats, Stats), stats.text
    assert (stats.graph_hits, stats.details) == (2, ())


def test_a_model_the_size_of_llama_70b_builds_in_under_4_gib(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(sizes | heads | kind))
    source, profiles = parse_source(f"hf:{tmp_path}", SourceOptions(seq_lens=(2048,))), parse_archs("mi300x")
    with BuildSession(Store.open(), "triton") as session:
        call = Call.of(partial(call_with_the_backend, partial(peak_memory, source)), source.label)
        trace(session, profiles, call, Access())
        report = session.finish(tmp_path / "model.pack", profiles)
    (note,) = report.notes
    print(f"{len(report.kernels)} kernels; the worker's peak was {note}")
    assert report.graphs == 1
    assert int(note.split()[0]) < 4096
