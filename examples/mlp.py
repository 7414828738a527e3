"""A two-layer network, trained for five steps. It knows nothing of torchext."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@torch.compile
def loss_of(x, target):
    return (model(x) - target).square().mean()


for _ in range(5):
    x, target = torch.randn(32, 256).cuda(), torch.randn(32, 10).cuda()
    loss_of(x, target).backward()
    optimizer.step()
    optimizer.zero_grad()
