"""Serving, loading and launching kernels on a node."""
