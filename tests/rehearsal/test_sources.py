"""What Dynamo is given for each kind of source. Nothing here runs Inductor."""

import argparse
import importlib.util
import json

import pytest

from support.virtual_jobs import run_cases
from torchext.cli.source_options import add_source_options, source_options
from torchext.errors import UsageError
from torchext.workloads import SourceOptions, parse_source

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
CONFIGS = {
    "llama": {**SMALL, "architectures": ["LlamaForCausalLM"], "vocab_size": 64, "dtype": "bfloat16"},
    "bert": {**SMALL, "architectures": ["BertForSequenceClassification"], "max_position_embeddings": 24},
    "vit": {**SMALL, "image_size": 32},
    "t5": {
        "architectures": ["T5ForConditionalGeneration"],
        "num_layers": 1,
        "d_model": 32,
        "decoder_start_token_id": 0,
    },
    "whisper": {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10},
    "wav2vec2": {**SMALL, "conv_dim": [16], "conv_stride": [5], "conv_kernel": [10]},
    "own": {"auto_map": {"AutoConfig": "own.OwnConfig"}},
}


def case(source, **options):
    return "support.virtual_jobs:trace", (source, options)


def factory(name, **options):
    return case(f"support.virtual_models:{name}", **options)


def inputs(traced):
    assert isinstance(traced, dict), traced.text
    return [graph["inputs"] for graph in traced["graphs"]]


def shapes(traced):
    return [[shape for shape, _ in graph] for graph in inputs(traced)]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    (folder / "neighbour.py").write_text("SIZE = 6\n")
    script = (
        "import torch\nfrom neighbour import SIZE\ndef make():\n  return torch.nn.Tanh(), torch.ones(SIZE)\n"
    )
    (folder / "random.py").write_text(script + "if __name__ == '__main__':\n  raise SystemExit(1)\n")
    (folder / "unguarded.py").write_text(
        "import torchext\ndef make(): ...\ntorchext.prebuild(make, 'mi250')\n"
    )
    names = [
        "keywords",
        "branching",
        "dividing_by_data",
        "model_alone",
        "swapped",
        "no_inputs",
        "with_argument",
    ]
    cases = {name: factory(name) for name in (*names, "no_graph", "mpl", "with_extension")}
    cases |= {
        dynamic: factory("three_sizes", dynamic=dynamic) for dynamic in ("auto", "none", "all", "batch")
    }
    cases |= {
        "file": case(f"{folder}/random.py:make", dtype="fp16", mode="max_autotune"),
        "unguarded": case(f"{folder}/unguarded.py:make"),
        "no module": case("no_such_module:make"),
        "meta": factory("tied_on_meta", train=True),
        "optimizer": factory("mlp", train=True, optimizer="AdamV"),
    }
    return run_cases(cases, preload=["support.virtual_models"])


def test_a_file_imports_its_neighbours_and_does_not_run_as_a_script(traced):
    (graph,) = traced["file"]["graphs"]
    assert graph == {
        "inputs": [((6,), "float16")],
        "parameters": 0,
        "devices": {"cuda"},
        "mode": "max-autotune",
    }


def test_a_dict_is_passed_by_keyword(traced):
    assert shapes(traced["keywords"]) == [[(3, 5), (5,)]]


def test_a_model_on_meta_keeps_its_ties_and_its_optimizer(traced):
    forward, *step = traced["meta"]["graphs"]
    assert (forward["parameters"], forward["devices"]) == (1, {"cuda"})
    assert [graph["inputs"] for graph in step] == [[((1 << 20, 1 << 16), "float32")]]  # one gradient


@pytest.mark.parametrize(
    ("dynamic", "expected"),
    [
        ("auto", [(4, 16), ("?", 16), (9, 16), (12, 16)]),
        ("none", [(4, 16), (9, 16), (12, 16)]),
        ("all", [("?", "?")]),
        ("batch", [("?", 16)]),
    ],
)
def test_several_input_sets_give_the_graphs_that_a_node_may_meet(traced, dynamic, expected):
    assert shapes(traced[dynamic]) == [[shape] for shape in expected]


def test_a_branch_on_data_is_traced_on_one_side_and_named(traced):
    assert len(inputs(traced["branching"])) == 2
    (note,) = traced["branching"]["notes"]
    assert "only the path for zeros is prebuilt" in note
    assert "virtual_models.py:" in note


def test_a_custom_op_that_needs_a_real_gpu_gives_its_shapes_and_a_note(traced):
    assert shapes(traced["with_extension"]) == [[(4,)], [(5, 3)]]
    (note,) = traced["with_extension"]["notes"]
    assert "torchext_tests::extension may be missing; it stopped at RuntimeError: no ROCm-capable" in note


def test_an_error_that_follows_from_a_guessed_value_is_a_note(traced):
    assert "ZeroDivisionError" in traced["dividing_by_data"]["notes"][-1]


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        (
            "model_alone",
            "UsageError",
            "model_alone returned one Linear\n  hint: return (model, example_inputs)",
        ),
        ("swapped", "UsageError", "returned one Tensor as its model"),
        ("no_inputs", "UsageError", "returned None as its inputs"),
        ("with_argument", "UsageError", "is not a function without arguments"),
        ("mpl", "UsageError", "has no mpl\n  hint: did you mean mlp?"),
        ("unguarded", "UsageError", "starts a build when a worker imports it"),
        ("no module", "UsageError", "there is no module no_such_module"),
        ("optimizer", "UsageError", "torch.optim has no AdamV"),
        ("no_graph", "BuildError", "has no graph and launches no Triton kernel"),
    ],
)
def test_a_bad_factory_is_told_what_is_wrong(traced, name, kind, text):
    assert traced[name].kind == kind
    assert text in traced[name].text


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("needs transformers")
    root = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps({"model_type": name, **config}))
    (root / "own/own.py").write_text(f"open({str(root / 'ran')!r}, 'w')\n")
    cases = {name: case(f"hf:{root / name}") for name in ("vit", "t5", "whisper", "wav2vec2", "own")}
    cases |= {
        "bert": case(f"hf:{root}/bert", train=True, batch_sizes=2),
        "decode": case(f"hf:{root}/llama", decode=32, seq_lens=8, batch_sizes=2),
        "class": case(f"hf:{root}/bert", model_class="AutoModle"),
        "encoder": case(f"hf:{root}/bert", decode=256),
        "vision": case(f"hf:{root}/vit", decode=256),
    }
    options = {"preload": ["transformers.modeling_utils"], "env": {"HF_HUB_OFFLINE": "1"}}
    return {**run_cases(cases, **options), "root": root}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit", {(1, 3, 32, 32)}),
        ("t5", {(1, 128)}),
        ("whisper", {(1, 80, 20), (1, 128)}),
        ("wav2vec2", {(1, 16000)}),
        ("bert", {(2, 24), (2,)}),
    ],
)
def test_each_family_gets_the_inputs_of_its_processor(hub, name, expected):
    assert expected <= {shape for graph in shapes(hub[name]) for shape in graph}
    assert hub[name]["notes"] == []


def test_decoding_gives_a_prefill_graph_and_one_step_over_a_static_cache(hub):
    prefill, step, any_prefill, *_ = inputs(hub["decode"])
    assert ((2, 8), "int64") in prefill
    assert {((2, 1), "int64"), ((2, 2, 32, 16), "bfloat16")} <= set(step)
    assert ((2, 30), "int64") in any_prefill  # then come all other lengths, from the longest
    assert hub["decode"]["notes"] == []


def test_remote_code_does_not_run_unless_asked_for(hub):
    assert "--trust-remote-code" in hub["own"].text
    assert not (hub["root"] / "ran").exists()


def test_a_model_that_cannot_do_what_is_asked_is_refused(hub):
    assert "did you mean AutoModel?" in hub["class"].text
    assert "BertForSequenceClassification cannot decode" in hub["encoder"].text
    assert "AutoModelForCausalLM cannot be made" in hub["vision"].text


def flags(line):
    parser = argparse.ArgumentParser()
    add_source_options(parser)
    return source_options(parser.parse_args(line))


def test_flags_and_keywords_mean_the_same_however_they_are_typed():
    typed = flags(["--dtype", "BF16", "--batch-size", "1, 8", "--batch-size", "8;16", "--option", "a.b=true"])
    assert typed == SourceOptions.parse(dtype="torch.bfloat16", batch_sizes=[1, 8, 16], options={"a.b": True})
    assert typed == SourceOptions(dtype="bfloat16", batch_sizes=(1, 8, 16), options={"a.b": True})
    assert flags([]) == SourceOptions()


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--dtype bfloat", "did you mean bfloat16"),
        ("--autocast fp32", "unknown dtype"),
        ("--batch-size 0", "positive whole numbers"),
        ("--seq-len 1.5", "positive whole numbers"),
        ("--mode max-autotun", "did you mean max-autotune"),
        ("--dynamic all,batch", "dynamic takes one of"),
        ("--optimizer AdamW", "add --train"),
        ("--train --optimizer AdamW(lr=print())", "cannot read the optimizer"),
        ("--train --decode 256", "training excludes"),
        ("--decode 64 --seq-len 64", "no room to decode"),
        ("--option freezing", "NAME=VALUE"),
    ],
)
def test_a_bad_flag_is_refused(line, text):
    with pytest.raises(UsageError, match=text):
        flags(line.split())


@pytest.mark.parametrize(
    ("source", "options", "text"),
    [
        ("model.py", {}, "name the factory: model.py:make"),
        ("absent.py:make", {}, "there is no file absent.py"),
        ("hf:", {}, "lacks a name"),
        ("hf:./absent", {}, "no config.json"),
        ("models:make", {"batch_sizes": 8}, "hf: sources only"),
        ("models:make", {"batch_size": 8}, "did you mean batch_sizes"),
        (lambda: None, {}, "a worker cannot import"),
        (7, {}, "not a source"),
    ],
)
def test_a_bad_source_is_refused_before_a_worker_starts(source, options, text):
    with pytest.raises(UsageError, match=text):
        parse_source(source, SourceOptions.parse(**options))


def test_a_function_is_named_so_that_a_worker_can_import_it():
    source = parse_source(run_cases)
    assert (source.kind, source.location, source.factory) == ("module", "support.virtual_jobs", "run_cases")
