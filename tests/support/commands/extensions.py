"""Builds extensions and a graph for the CPU, and checks their numbers: extensions.py FOLDER [CHANGE]

CHANGE is `source`, `header` or `flag`, and then it stops after the HIP extension.
"""

import ctypes
import sys
from pathlib import Path

import torch
from torch.utils.cpp_extension import load, load_inline

SOURCE = """
#include <hip/hip_runtime.h>
#include "offset.h"
__global__ void scale(float* x) { x[threadIdx.x] = x[threadIdx.x] * %d + OFFSET + MORE; }
extern "C" int launch(float* x) { scale<<<1, 64>>>(x); return hipGetLastError(); }
"""
HOST = '#include <stdint.h>\nextern "C" int32_t answer() { return %d; }'
folder, change = Path(sys.argv[1]), sys.argv[2:]
folder.mkdir(exist_ok=True)

(folder / "scale.hip").write_text(SOURCE % (2 + ("source" in change)))
(folder / "offset.h").write_text(f"#define OFFSET {int('header' in change)}\n")
flags = [f"-DMORE={int('flag' in change)}", "--offload-arch=native", f"-I'{folder}/not there'", "-I", "."]
library = load("scale", [str(folder / "scale.hip")], extra_cuda_cflags=flags, is_python_module=False)
assert ctypes.CDLL(library).launch(ctypes.c_void_p(torch.empty(64, device="cuda").data_ptr())) == 0
if change:
    sys.exit()

for number in (41, 42):  # under one name
    library = load_inline("host", HOST % number, is_python_module=False, no_implicit_headers=True)
    assert ctypes.CDLL(library).answer() == number

x = torch.linspace(0, 1, 100)
on_both = torch.compile(lambda x, y: (x.exp() * 2, y + 1))
torch.testing.assert_close(on_both(x, torch.empty(4, device="cuda"))[0], x.exp() * 2)
