"""Keeps a command on a virtual GPU, which computes nonsense, from the user's files and services."""
