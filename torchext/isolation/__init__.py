"""Keeps a command that runs on a virtual GPU, and so computes nonsense, from the user's files and services."""
