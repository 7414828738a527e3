"""What a program sees on a virtual GPU."""

from pathlib import Path

import pytest

from support.virtual_jobs import run_cases

EXAMPLE = str(Path(__file__).parents[2] / "examples/transformer.py")
PROBES = (
    "attention",
    "code_under_inference_mode",
    "code_with_constants",
    "values",
    "devices",
    "frozen",
    "recurrent",
    "data_parallel",
    "questions_in_forward",
    "undone_patch",
)


def probe(name, *arguments):
    return f"support.virtual_probes:{name}", arguments


@pytest.fixture(scope="module")
def seen():
    cases = {name: probe(name) for name in PROBES}
    cases |= {"nchw": probe("libraries", "0"), "nhwc": probe("libraries", "1")}
    return run_cases(cases, preload=["support.virtual_probes"])


def test_attention_follows_rocms_rules(seen):
    assert seen["attention"] == {
        "half": "flash",
        "float": "efficient",
        "mask": "efficient",
        "mask of another type": "math",
        "grouped": "flash",
        "grouped with a mask": "math",
        "causal, not square": "efficient",
        "head of 512": "flash",
        "head of 520": "math",
        "float64": "math",
        "the user's order": "efficient",
    }


def test_inductor_generates_rocm_code_with_fused_attention_under_inference_mode(seen):
    code = seen["code_under_inference_mode"]
    assert "_scaled_dot_product_flash_attention" in code
    assert "type='hip', index=0, multi_processor_count=304, cc='gfx942', major=9" in code
    assert "'is_hip': True" in code


def test_constants_made_in_forward_keep_their_values_and_their_device(seen):
    code, constants = seen["code_with_constants"]
    assert "0.375" in code
    assert "2.5" in code
    assert constants == [("cuda", [float(i * i) for i in range(16)])]


def test_convolution_batch_norm_and_autocast_are_chosen_as_on_rocm(seen):
    assert (seen["nchw"]["channels last"], seen["nhwc"]["channels last"]) == (False, True)
    assert seen["nchw"]["batch norm"] == ["aten::miopen_batch_norm"]
    assert seen["nchw"]["autocast"] == ("torch.bfloat16", "torch.float32")


def test_small_tensors_keep_their_values(seen):
    assert seen["values"]["known"] == [[1, 1, 2, 1]] * 3 + [[2]]
    assert seen["values"]["loaded on"] == "cuda:0"
    assert seen["values"]["notes before"] == []


def test_reading_unknown_values_gives_zeros_and_a_note_with_the_line(seen):
    assert seen["values"]["guess"] == 0
    assert not seen["values"]["out is an operand"]
    (note,) = seen["values"]["notes after"]
    assert "virtual_probes.py:" in note
    assert note.endswith("got zeros for a tensor's floats, outside compiled code")


def test_the_compiler_is_never_given_guessed_values(seen):
    assert "needs a tensor's values" in seen["frozen"]


def test_recurrent_layers_run_between_graphs(seen):
    assert seen["recurrent"] == [(2, 5, 4)] * 3 + [(2, 5, 8)]


def test_synchronized_batch_norm_trains_under_ddp(seen):
    output, gradients, *_ = seen["data_parallel"]
    assert (output, gradients) == (((2, 8, 3, 3), "torch.float16"), [((8,), "torch.float32")] * 2)


def test_ddps_stand_ins_have_each_method_of_torchs_and_describe_the_model(seen):
    *_, logged, unanswered = seen["data_parallel"]
    expected = {"backend_name": "nccl", "world_size": 2, "has_sync_bn": 1, "find_unused_parameters": 1}
    assert logged.items() >= {**expected, "total_parameter_size_bytes": (32 + 3 * 8) * 4}.items()
    assert unanswered == []


def test_questions_about_the_device_do_not_break_the_graph(seen):
    assert seen["questions_in_forward"] == 304


def test_devices_and_streams_can_be_switched(seen):
    assert seen["devices"] == ("cuda:7", "cuda:0", "gfx942:sramecc+:xnack-", (9, 4))


def test_a_patch_that_did_not_take_effect_fails_the_self_check(seen):
    assert seen["undone_patch"].kind == "MissingHookPoint"
    assert "self-check failed: Inductor's device is ('hip', 'gfx900', 1, 64)" in seen["undone_patch"].text


def test_generated_kernels_agree_with_eager_under_tritons_interpreter():
    outcome = run_cases({"block": probe("interpreted", EXAMPLE)}, env={"TRITON_INTERPRET": "1"})["block"]
    assert isinstance(outcome, tuple), outcome.text
    errors, kernels, notes = outcome
    assert notes == []  # so no result is a guess
    assert len(errors) == 14
    assert max(errors.values()) < 1e-4, errors
    assert any("softmax" in name and "backward" in name for name in kernels)
