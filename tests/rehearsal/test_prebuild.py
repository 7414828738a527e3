"""From a model to a pack, and from that pack to a start that compiles nothing."""

import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import torchext
from support import tools
from support.prebuilding import MODELS, SMALL, build_and_start, names
from torchext.bundle import Bundle
from torchext.errors import BuildError
from torchext.store import open_pack
from torchext.targets import PROFILES, Software

EXAMPLE = f"{Path(__file__).parents[2]}/examples/transformer.py:make"


def built(report):
    return [each.built for kernel in report.kernels for each in kernel.slices.values()]


@pytest.mark.slow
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


@pytest.mark.slow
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


RESNET = {
    "model_type": "resnet",
    "layer_type": "basic",
    "depths": [1],
    "hidden_sizes": [8],
    "embedding_size": 8,
}
OTHER_MODELS = [
    ({**SMALL, "model_type": "bert"}, {"dynamic": "batch,seq", "batch_sizes": 2}),
    ({**SMALL, "model_type": "vit", "image_size": 32}, {"inference_mode": True}),
    ({"model_type": "gpt2", "n_layer": 1, "architectures": ["GPT2LMHeadModel"]}, {"train": True}),
    ({**RESNET, "architectures": ["ResNetForImageClassification"]}, {"train": True}),
]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            {**SMALL, "model_type": "llama", "num_key_value_heads": 2, "num_hidden_layers": 1},
            {"dtype": "bf16"},
        ),
        *(OTHER_MODELS if tools.EXTENDED else []),
    ],
    ids=lambda value: value.get("model_type", "-".join(value)),
)
def test_a_config_is_enough_to_prebuild_a_transformers_model(tmp_path, monkeypatch, config, options):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert build_and_start(f"hf:{tmp_path}", "mi300x", tmp_path, **options).notes == ()
