"""Ray Train, on a cluster that the script starts. Ray finds the GPUs itself."""

import os
import sys

import ray.train.torch
import torch
from torch import nn


def train():
    model = ray.train.torch.prepare_model(torch.compile(nn.Sequential(nn.Linear(32, 64), nn.GELU())))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = model(torch.randn(8, 32, device=ray.train.torch.get_device())).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ray.train.report({"loss": loss.item()})


ray.init(include_dashboard=False, object_store_memory=80 << 20)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=int(sys.argv[1]), use_gpu=True),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("ray-out")),
).fit()
