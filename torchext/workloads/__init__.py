"""What `prebuild` and `verify` trace: a factory, or a Hugging Face model. Parsing needs no torch."""

from torchext.workloads.options import SourceOptions
from torchext.workloads.source import ModelSource, parse_source

__all__ = ["ModelSource", "SourceOptions", "parse_source"]
