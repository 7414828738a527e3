"""TRL's supervised fine-tuning of a small Llama, with LoRA."""

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

words = Tokenizer(models.WordLevel({str(number): number for number in range(256)}, "0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
)
rows = Dataset.from_dict({"text": [" ".join(map(str, range(row + 2, row + 40))) for row in range(16)]})
SFTTrainer(
    AutoModelForCausalLM.from_config(config),
    SFTConfig(
        "trl-out",
        per_device_train_batch_size=4,
        max_steps=3,
        max_length=32,
        torch_compile=True,
        logging_steps=1,
        report_to="none",
    ),
    train_dataset=rows,
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
).train()
