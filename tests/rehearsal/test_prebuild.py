"""From a model to a pack, and from that pack to a start that compiles nothing."""

import dataclasses
import importlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import torchext
from support.virtual_jobs import peak_memory, run_cases
from torchext.building.commands import call_with_the_backend
from torchext.building.session import BuildSession
from torchext.building.tracing import trace
from torchext.building.verify import start_from
from torchext.bundle import Bundle
from torchext.errors import BuildError
from torchext.job.stats import Stats
from torchext.rehearsal.command import Call
from torchext.sandbox.access import Access
from torchext.store import Store, open_pack
from torchext.targets import PROFILES, Software, parse_archs
from torchext.workloads import SourceOptions, parse_source

EXAMPLE = f"{Path(__file__).parents[2]}/examples/transformer.py:make"
MODELS = "support.virtual_models"


def build_and_start(source, archs, directory, **options):
    """The build's report, once a start on each GPU has found everything in the pack."""
    report = torchext.prebuild(source, archs, directory / "model.pack", codegen="triton", **options)
    parsed = parse_source(source, SourceOptions.parse(**options))
    for start in start_from(open_pack(report.output), parsed, parse_archs(archs)):
        assert start.stats.details == ()
        assert min(start.stats.hits, start.stats.graph_hits) > 0
    return report


def names(report):
    return [kernel.name for kernel in report.kernels]


def built(report):
    return [each.built for kernel in report.kernels for each in kernel.slices.values()]


@pytest.mark.long
def test_the_example_serves_both_gpus_and_a_second_build_compiles_nothing(tmp_path):
    report = build_and_start(EXAMPLE, "mi250,mi300x", tmp_path)
    assert (report.graphs, report.notes) == (2, ())
    assert all(kernel.slices.keys() == {"gfx90a", "gfx942"} for kernel in report.kernels)
    assert len(names(report)) > len(set(names(report)))  # a kernel has several candidates
    assert all(built(report))

    again = torchext.prebuild(EXAMPLE, "mi250,mi300x", tmp_path / "again.pack", codegen="triton")
    assert not any(built(again))
    assert again.output.read_bytes() == report.output.read_bytes()


def test_backward_and_the_optimizers_step_are_prebuilt(tmp_path):
    options = {"train": True, "autocast": "bf16", "optimizer": "AdamW(lr=3e-4)"}
    report = build_and_start(f"{MODELS}:mlp", "mi300x", tmp_path, **options)
    assert any("gelu_backward" in name for name in names(report))
    assert any(name.startswith("triton_for_") for name in names(report))


@pytest.mark.slow
def test_a_graph_that_recomputes_random_numbers_is_prebuilt(tmp_path):
    assert build_and_start(f"{MODELS}:checkpointed", "mi300x", tmp_path, train=True).notes == ()


@pytest.mark.long
def test_configs_that_inductor_adds_once_it_knows_the_registers_are_prebuilt(tmp_path):
    report = build_and_start(f"{MODELS}:variance", "mi300x", tmp_path)
    unscaled = torchext.prebuild(
        f"{MODELS}:variance", "mi300x", codegen="triton", options={"dynamic_scale_rblock": False}
    )
    assert len(report.kernels) > len(unscaled.kernels)
    assert all(built(report))


def test_user_kernels_are_prebuilt_inside_the_graph_and_inside_a_custom_op(tmp_path):
    report = build_and_start(f"{MODELS}:user_kernels", "mi250", tmp_path)
    assert names(report) == ["in_custom_op", "in_graph", "in_graph"]


@pytest.mark.long
def test_a_kernel_that_needs_too_much_lds_falls_back_as_on_a_node_or_fails_the_build(tmp_path):
    source = f"{MODELS}:pipelined"
    roomy = torchext.prebuild(source, "mi300x", tmp_path / "roomy.pack", codegen="triton")
    (kernel,) = roomy.kernels
    needed = Bundle.from_bytes(open_pack(roomy.output).get("kernels", kernel.key)).slices[0].launch.lds

    tight = dataclasses.replace(PROFILES["mi300x"], name="tight", lds=needed - 1)
    heuristics = importlib.import_module("torch._inductor.runtime.triton_heuristics")
    if hasattr(heuristics.CachingAutotuner, "compile_by_disabling_pipelining"):
        assert names(build_and_start(source, [tight], tmp_path)) == ["staged_product"] * 2

    before = roomy.output.read_bytes()
    with pytest.raises(
        BuildError, match=f"no config of staged_product fits tiny.*\n.*needs {needed} bytes of LDS"
    ):
        torchext.prebuild(
            source, [dataclasses.replace(tight, name="tiny", lds=1)], roomy.output, codegen="triton"
        )
    assert roomy.output.read_bytes() == before


def test_a_profile_from_a_node_with_another_torch_is_refused():
    node = dataclasses.replace(PROFILES["mi300x"], software=Software(torch="1.0+rocm"))
    with pytest.raises(BuildError, match=r"torch: the node has 1\.0\+rocm"):
        torchext.prebuild(EXAMPLE, [node])


@pytest.mark.parametrize(
    ("factory", "status", "text"),
    [
        ("raising_model", 1, "must have same reduction dim"),
        ("raising_factory", 1, 'raise RuntimeError("the checkpoint is missing")'),
        ("model_alone", 2, "returned one Linear"),
    ],
)
def test_a_failed_build_is_short_and_leaves_no_pack(tmp_path, factory, status, text):
    source = f"{Path(__file__).parents[1]}/support/virtual_models.py:{factory}"
    command = [
        sys.executable,
        "-m",
        "torchext",
        "build",
        source,
        "--arch",
        "mi250",
        "-o",
        tmp_path / "model.pack",
    ]
    done = subprocess.run([*command, "--codegen", "triton"], capture_output=True, text=True)
    error = done.stderr[done.stderr.index("error: ") :]
    assert done.returncode == status
    assert source in error
    assert text in error
    assert len(error.splitlines()) <= 6
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_flex_attention_is_prebuilt_forward_and_backward(tmp_path):
    report = build_and_start(f"{MODELS}:flex", "mi300x", tmp_path, train=True)
    assert len({name for name in names(report) if name.startswith("triton_tem_")}) == 2


@pytest.mark.slow
def test_each_gpu_gets_the_fp8_type_that_the_model_picks_for_it(tmp_path):
    report = build_and_start(f"{MODELS}:fp8", "mi300x,mi355x", tmp_path)
    pack = open_pack(report.output)
    bundles = [Bundle.from_bytes(pack.get("kernels", kernel.key)) for kernel in report.kernels]
    types = {(b.targets, kind.split(":")[0]) for b in bundles for _, kind in b.signature if "fp8" in kind}
    assert types == {(("gfx942",), "*fp8e4b8"), (("gfx950",), "*fp8e4nv")}


@pytest.mark.slow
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


SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
RESNET = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [1],
    "hidden_sizes": [8],
    "embedding_size": 8,
}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            {**SMALL, "model_type": "llama", "num_key_value_heads": 2, "num_hidden_layers": 1},
            {"dtype": "bf16"},
        ),
        *(
            pytest.param(config, options, marks=pytest.mark.slow)
            for config, options in [
                ({**SMALL, "model_type": "bert"}, {"dynamic": "batch,seq", "batch_sizes": 2}),
                ({**SMALL, "model_type": "vit", "image_size": 32}, {"inference_mode": True}),
                ({"model_type": "gpt2", "n_layer": 1, "architectures": ["GPT2LMHeadModel"]}, {"train": True}),
                ({**RESNET, "architectures": ["ResNetForImageClassification"]}, {"train": True}),
            ]
        ),
    ],
    ids=lambda value: value.get("model_type", "-".join(value)),
)
def test_a_config_is_enough_to_prebuild_a_transformers_model(tmp_path, monkeypatch, config, options):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert build_and_start(f"hf:{tmp_path}", "mi300x", tmp_path, **options).notes == ()


@pytest.mark.slow
def test_generate_on_a_node_finds_its_prefill_and_decode_graphs(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, "model_type": "llama"}))
    pack = tmp_path / "model.pack"
    torchext.prebuild(f"hf:{tmp_path}", "mi300x", pack, codegen="triton", decode=32, seq_lens=8)
    case = "support.virtual_jobs:generate_as_documented", (str(tmp_path), str(pack))
    stats = run_cases({"node": case}, env={"TORCHEXT_CACHE_DIR": str(tmp_path / "empty")})["node"]
    assert isinstance(stats, Stats), stats.text
    assert (stats.graph_hits, stats.details) == (2, ())


@pytest.mark.slow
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
