"""A small GPT, trained as nanoGPT does: with evaluation, checkpoints, and DDP under torchrun."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 512, 64, 128, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, text):
        x = self.blocks(self.tokens(text[:, :-1]) + self.positions.weight)
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), text[:, 1:].flatten())


def main():
    is_ddp = "RANK" in os.environ
    if is_ddp:
        dist.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, world = (dist.get_rank(), dist.get_world_size()) if is_ddp else (0, 1)
    torch.set_float32_matmul_precision("high")

    data = TensorDataset(torch.randint(VOCABULARY, (20 * world, LENGTH + 1)))
    batches = DataLoader(data, 8, sampler=DistributedSampler(data, world, rank), pin_memory=True)
    model = GPT().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled = torch.compile(model)
    trained = DistributedDataParallel(compiled, bucket_cap_mb=1) if is_ddp else compiled

    for epoch in range(2):
        for (text,) in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = trained(text.cuda(non_blocking=True))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                print(f"epoch {epoch}: loss {compiled(data[:8][0].cuda()).item():.3f}")
            os.makedirs("out", exist_ok=True)
            torch.save(model.state_dict(), "out/model.pt")
    if is_ddp:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
