"""Runs a command on virtual GPUs: a supervisor in the caller, and an agent in each of its processes."""
