"""The Triton hook: each compile for an AMD GPU is answered from the store."""
