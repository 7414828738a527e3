import triton  # noqa: F401
