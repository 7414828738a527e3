"""Hugging Face's Trainer, with LoRA if the argument says so."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

config = AutoConfig.for_model(
    "llama",
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(config)
if "lora" in sys.argv:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
rows = [
    {
        "input_ids": (t := torch.randint(256, (32,))),
        "labels": t,
        "attention_mask": torch.ones(32, dtype=torch.long),
    }
    for _ in range(16)
]
args = TrainingArguments(
    "trainer-out",
    per_device_train_batch_size=8,
    num_train_epochs=2,
    torch_compile=True,
    bf16=True,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    report_to="none",
    load_best_model_at_end=True,
)
trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8])
trainer.train()
trainer.save_model()
