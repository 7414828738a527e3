"""All that is known of vLLM, SGLang and AITER. Each stays in its own module, and is probed for."""
