"""What `prebuild` and `verify` trace: a factory, or a Hugging Face model. Parsing needs no torch."""

from torchext.inductor.sources.options import SourceOptions
from torchext.inductor.sources.source import Source, parse_source

__all__ = ["Source", "SourceOptions", "parse_source"]
