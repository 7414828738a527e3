"""DeepSpeed's engine, at the stage of ZeRO that the last argument gives."""

import sys

import deepspeed
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[-1]), "reduce_bucket_size": 1 << 16},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
engine.compile()
for _ in range(3):
    engine.backward(engine(torch.randn(8, 32, device=engine.device, dtype=torch.bfloat16)).sum())
    engine.step()
engine.save_checkpoint("deepspeed-out")
