"""Tiny models, with a tokenizer of their own."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "dtype": "bfloat16",
}
KINDS = {
    "llama": ("LlamaConfig", "LlamaForCausalLM", {}),
    "experts": ("MixtralConfig", "MixtralForCausalLM", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def save(kind, directory, weights=False):
    configuration, architecture, more = KINDS[kind]
    config = getattr(transformers, configuration)(**_SIZES, **more, architectures=[architecture])
    config.save_pretrained(directory)
    if weights:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"a{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=letters[2]).save_pretrained(
        directory
    )
    return directory
