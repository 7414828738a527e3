"""What a server gets on the virtual GPU, shown with a small package that passes for an unknown vLLM."""

import json
import sys

import pytest

from support import tools
from support.node import RocmNode
from torchext.libraries import traffic
from torchext.store import Pack
from torchext.store.entry import HELPERS

PACKAGES = tools.TESTS / "support/servers/small"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    node = RocmNode(home := tmp_path_factory.mktemp("server"), [], first=PACKAGES)
    (home / "vllm").write_text(f"#!{sys.executable} -P\nimport vllm.serve\nvllm.serve.main()\n")
    (home / "vllm").chmod(0o755)
    node.environ |= {"TORCHEXT_CODEGEN": "triton", "XDG_STATE_HOME": home}
    return node, home


@pytest.fixture(scope="module")
def built(machine):
    node, home = machine
    flags = ["--arch", "mi300x", "-o", home / "pack", "--log", home / "log", "--json"]
    return json.loads(node.torchext("build", *flags, "--", home / "vllm", 1001).stdout)


def test_it_sees_the_gpu_and_the_variables_of_its_runner(machine, built):
    seen = json.loads((machine[1] / "log").read_text().partition("seen ")[2].splitlines()[0])
    assert seen == {
        "amdsmi": ["gfx942", "0x74a1", 8],
        "rocminfo": ["gfx942", "304"],
        "variables": ["1", "112"],
        "host": "127.0.0.1",
    }


def test_the_report_says_what_was_exercised_and_what_could_not_be_answered(built):
    [run] = built["runs"]
    assert run["requests"] > 200
    assert "56 tokens" in run["ending"] and "logprobs" in run["ending"]
    for words in (
        "small::reduce has no fake implementation",
        "only its kernels are served: vllm.compilation.decorators._try_load_aot_compiled_fn does not exist",
        "the server refused a request with bad_words",
    ):
        assert any(words in note for note in built["notes"]), words
    assert not any("small::scale" in note or "longer run" in note for note in built["notes"])


def test_the_pack_has_what_vllm_found_out_about_the_models_class(machine, built):
    pack = Pack(machine[1] / "pack")
    [entry] = (data for key in pack.keys(HELPERS) if b"Llama" in (data := pack.get(HELPERS, key)))
    assert "model_executor/models/llama.py" in json.loads(entry)["files"]
    assert "torch" in json.loads(entry)["distributions"] and b'"/' not in entry


def test_other_requests_and_a_kv_cache_over_2_gib_compile_nothing(machine, built):
    node, home = machine
    done = node.torchext("verify", home / "pack", "--json", "--", home / "vllm", 40000, check=False)
    [start], problems = (json.loads(done.stdout)[part] for part in ("starts", "problems"))
    assert (start["details"], start["hits"] > 2, start["module_hits"]) == ([], True, 1)  # AITER's
    assert "1 graph(s) that could not be stored" in problems[0]  # as this release's are not


def test_a_server_that_dies_is_an_error_that_shows_the_first_cause(machine):
    node, home = machine
    done = node.torchext("build", "--arch", "mi300x", "--", home / "vllm", 0, check=False)
    assert done.returncode == 1
    assert "did not answer its requests" in done.stderr and "ValueError: no blocks" in done.stderr


@pytest.mark.parametrize("longest", [1, 2, 56, 131064])
def test_requests_fit_the_model_and_the_gates_are_its_own(longest):
    for_a_build, for_the_gate = (
        [request for together in plan([], longest) for request in together]
        for plan in (traffic.for_a_build, traffic.for_the_gate)
    )
    assert all(
        0 <= each.prefix <= each.length <= longest and each.length for each in for_a_build + for_the_gate
    )
    assert {1, longest} <= {each.length for each in for_a_build}
    assert sum(each not in for_a_build for each in for_the_gate) > 40


@pytest.mark.parametrize("plan", [traffic.for_a_build, traffic.for_the_gate])
def test_requests_bring_each_adapter_and_count_of_images_that_the_server_allows(plan):
    inputs = [{"adapter": "a"}, {"adapter": "b"}, {"images": 1}, {"images": 2}]
    requests = [request for together in plan([], 504, inputs=inputs) for request in together]
    for options in inputs:
        assert len({each.length for each in requests if options.items() <= each.options.items()}) >= 3
