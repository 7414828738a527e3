"""Inference with weights that torchao has quantized, which also turns coordinate descent on."""

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).to("cuda", torch.bfloat16)
quantize_(model, Int8WeightOnlyConfig())
model = torch.compile(model)
with torch.no_grad():
    model(torch.randn(1, 128, device="cuda", dtype=torch.bfloat16))
