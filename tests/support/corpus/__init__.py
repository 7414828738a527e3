"""Real kernels of many kinds: some written directly, and some that Inductor generates on a virtual GPU."""

from support.corpus.case import TARGETS, Case

__all__ = ["TARGETS", "Case"]
