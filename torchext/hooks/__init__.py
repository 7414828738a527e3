"""One patch of torch or Triton a file. Each hands what it intercepts to `lookup`."""
