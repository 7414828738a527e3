from aiter.jit.core import compile_ops


@compile_ops(through_ctypes=True)
def padded(rows) -> int: ...
