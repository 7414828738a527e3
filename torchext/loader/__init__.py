"""`FatKernel`, and the HIP runtime that launches it."""
