"""Primus, AMD's launcher for TorchTitan and Megatron."""
