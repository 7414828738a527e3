"""Code with its device index exchanged is the code that Inductor writes for that device."""

import re

import pytest

from support.inductor_node import on_node
from torchext.graphs.device_index import is_portable, with_index, without_index


def wrappers_on_two_devices():
    import torch
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.utils import run_and_get_code
    from torch.nn import functional as F
    from torch.nn.attention.flex_attention import flex_attention

    CachingAutotuner.precompile = CachingAutotuner.run = lambda *_, **__: None

    def varied(x, weight):
        y = F.dropout(F.conv2d(x, weight), 0.1) + torch.randperm(16, device=x.device)
        y = F.scaled_dot_product_attention(y, y, y).sum(-1).sort().values
        return y.cumsum(-1) + torch.randn(16, device=x.device), torch._foreach_mul([x, weight], 2.0)

    def template(x, weight):
        return flex_attention(x, x, x)

    def wrappers(function, options, device):
        torch.compiler.reset()
        with torch.device("cuda", device):
            x, weight = torch.empty(2, 4, 16, 16).half(), torch.empty(4, 4, 1, 1).half()
        return run_and_get_code(torch.compile(function, options=options), x, weight)[1]

    cases = [(varied, {}), (varied, {"triton.cudagraphs": True, "combo_kernels": True}), (template, {})]
    return [[wrappers(*case, device) for device in (0, 7)] for case in cases]


def without_names(code):
    """Comments and the names of variables and files depend on the index too, and mean nothing."""
    return re.sub(r"(?<=stream)\d\b|#.*|filename=.*", "", code)


def test_code_for_device_0_becomes_inductors_own_code_for_device_7():
    for [first], [last] in on_node(wrappers_on_two_devices):
        assert "DeviceProperties(type='hip', index=7" in last
        assert is_portable(first, 0)
        assert is_portable(last, 7)
        assert without_names(with_index(without_index(first, 0), 7)) == without_names(last)


def test_only_the_graphs_own_index_is_taken_out():
    code = "get_raw_stream(1); get_raw_stream(10); empty_strided_cuda((1, 1), (1, 1)); x[1]"
    assert with_index(without_index(code, 1), 5) == code.replace("stream(1)", "stream(5)")


@pytest.mark.parametrize(
    "line",
    [
        "s = torch.cuda.Stream(device=0)",
        "state = torch.cuda.get_rng_state(device=0)",
        "AOTICudaGuard device_guard(0);",
        "with torch.cuda._DeviceGuard(1):",
        "Properties(kind='hip', index=0, units=4)",
        "device_idx = 0",
    ],
)
def test_unknown_spelling_of_an_index_keeps_code_on_its_device(line):
    assert not is_portable(f"with torch.cuda._DeviceGuard(0):\n{line}\n", 0)
    assert is_portable(f"with torch.cuda._DeviceGuard(0):\n  # {line}\n", 0)
