"""Decodes each argument with distilgpt2."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "distilbert/distilgpt2"
tokenizer, model = (
    AutoTokenizer.from_pretrained(name),
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to("cuda"),
)
model.forward = torch.compile(model.forward)
for prompt in sys.argv[1:] or ["The capital of France is"]:
    out = model.generate(
        **tokenizer(prompt, return_tensors="pt").to("cuda"),
        max_new_tokens=6,
        cache_implementation="static",
        max_cache_len=64,
        disable_compile=True,
    )
    print(tokenizer.decode(out[0]))
