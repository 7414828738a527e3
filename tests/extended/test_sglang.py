"""Unmodified `sglang serve` is built with no GPU, and does not pass the gate yet: scripts/servers."""

import json
from importlib.util import find_spec

import pytest

from support.servers import machine

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")

PREBUILT = {
    "_add_logit_bias_kernel",
    "_fwd_grouped_kernel_stage1",
    "_fwd_kernel",
    "_fwd_kernel_stage2",
    "_gather_logit_bias_kernel",
    "_row_logsumexp_topk_kernel",
    "_small_copy_kernel",
    "compute_position_kernel",
    "create_flashinfer_kv_indices_triton",
    "get_num_kv_splits_triton",
    "murmur_hash32_kernel",
    "softcap_inplace_logits_kernel",
    "write_req_to_token_pool_triton",
    "triton_poi_fused__to_copy_arange_0",
    "triton_poi_fused__to_copy_arange_1",
    "triton_poi_fused_copy__div_lt_mul_where_0",
    "triton_red_fused__to_copy_add_argmax_clamp_div_log_neg_2",
}
ALWAYS_MISSED = {
    ("sgl_kernel_jit_kvcache_256_256_32_false", "compiled on the node"),  # by hipcc
    ("sgl_kernel_jit_clamp_position_int64_t", "compiled on the node"),
    ("apply_scaling_penalties", "cannot be stored"),
}
# The sampler's code follows the batches, and the gate's requests race each other to form those.
MISSED_IN_SOME_BATCHES = {
    ("multinomial_with_seed", "other dtype"),
    ("triton_poi_fused__to_copy_arange_0", "other specialisation"),  # of multinomial_with_seed
    ("triton_poi_fused_copy__div_lt_mul_where_0", "other specialisation"),  # of apply_scaling_penalties
    ("_row_logsumexp_kernel", "never seen"),
}


def test_the_gate_fails_for_hip_modules_and_sampling_and_all_else_hits(tmp_path):
    from support.servers import models

    builder, pack = machine(tmp_path, []), tmp_path / "model.pack"
    command = ["--json", "--", "sglang", "serve", "--model-path", models.save("llama", tmp_path / "model")]
    command += ["--attention-backend", "triton", "--mem-fraction-static", 0.05, "--max-running-requests", 256]
    command += ["--cuda-graph-max-bs-decode", 32]
    how = {"env": {"TORCHEXT_CODEGEN": "triton"}, "timeout": 3600}
    built = json.loads(builder.torchext("build", "--arch", "mi300x", "-o", pack, *command, **how).stdout)
    assert built["runs"][0]["requests"] > 200
    assert {kernel["name"] for kernel in built["kernels"]} == PREBUILT

    gated = builder.torchext("verify", pack, *command, **how, check=False)
    report = json.loads(gated.stdout)
    [problem], [start] = report["problems"], report["starts"]
    assert (gated.returncode, start["ok"]) == (1, False)
    assert problem.endswith("has 1 graph(s) that could not be stored for mi300x")
    missed = {(each["name"].partition(" ")[0], each["reason"]) for each in start["details"]}
    assert missed - MISSED_IN_SOME_BATCHES == ALWAYS_MISSED
    assert {*start["misses"], *start["graph_misses"]} == {reason for _, reason in missed}
    assert start["run"]["requests"] == 49  # of 50: on this GPU every token is 0, which one's regex refuses
    assert start["hits"] > len(PREBUILT) and start["graph_hits"] > 0
