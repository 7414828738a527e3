"""An ordinary script that trains for ever, unless it is given a number of steps."""

import gc
import itertools
import os
import shutil
import sys

import torch

os.environ["TORCHINDUCTOR_SIZE_ASSERTS"] = "0"  # in the key, and read when Inductor is imported

torch.set_float32_matmul_precision("high")
model = torch.nn.Sequential(torch.nn.Linear(4096, 4096, bias=False), torch.nn.ReLU()).cuda()
optimizer = torch.optim.AdamW(model.parameters())
compiled, step = torch.compile(model), torch.compile(lambda: optimizer.step(), backend="eager")
for number in range(int(sys.argv[1])) if sys.argv[1:] else itertools.count():
    compiled(torch.empty(8192, 4096, device="cuda")).sum().backward()
    step()
    optimizer.zero_grad()
    gc.collect()  # or the trace's garbage may hold the first input, in a build as under stock torch
    print("step", number + 1)
    if number == 1 and os.path.exists("checkpoints"):
        shutil.move("checkpoints/last.pt", "checkpoints/old.pt")
        torch.save(model.state_dict(), "checkpoints/last.pt")
        os.remove("checkpoints/best.pt")
print("peak", torch.cuda.max_memory_allocated())
