"""Prebuilt wheels of CUDA and HIP extensions: find the one that fits a torch, or build it."""
