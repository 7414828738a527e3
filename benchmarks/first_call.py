"""first_call.py MODEL eager|compiled [LATER_CALLS]: an ordinary program, which prints its times."""

import gc
import json
import statistics
import sys
import time
import timeit

import torch
import transformers

import torchext
from support.node.libraries import stand_in_for_libraries


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda()
    tokens = torch.ones(1, 128, dtype=torch.long).cuda()
    return model, torch.no_grad()(lambda call: call(tokens))


def training():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 4096}
    config = transformers.LlamaConfig(num_hidden_layers=24, **sizes)
    model, tokens = (
        transformers.LlamaForCausalLM(config).bfloat16().cuda(),
        torch.ones(2, 128, dtype=torch.long).cuda(),
    )

    def step(call):
        (logits := call(tokens).logits).backward(torch.empty_like(logits))
        model.zero_grad()

    return model, step


libraries = stand_in_for_libraries()
model, step = globals()[sys.argv[1]]()
collecting = time.time()
gc.collect()  # or chance decides who pays for the one that the imports have made due
began = time.time()
call = torch.compile(model) if sys.argv[2] == "compiled" else model
step(call)
ended = time.time()
later = timeit.repeat(lambda: step(call), number=1, repeat=int(sys.argv[3])) if sys.argv[3:] else [0]
counts, cached = torchext.stats(), torch._dynamo.utils.counters["aot_autograd"]
found = {"frames": counts.frame_hits, "graphs": counts.graph_hits, "stock": cached["autograd_cache_hit"]}
times = {"seconds": ended - began, "ended": ended - (began - collecting), "later": statistics.median(later)}
print(json.dumps({**times, "found": next((name for name, hits in found.items() if hits), None)}))
