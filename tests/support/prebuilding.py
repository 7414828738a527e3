"""From a model to a pack, and from that pack to a start on the virtual GPU."""

import torchext
from torchext.building.verify import start_from
from torchext.store import open_pack
from torchext.targets import parse_archs
from torchext.workloads import SourceOptions, parse_source

MODELS = "support.virtual_models"
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}


def build_and_start(source, archs, directory, **options):
    """The build's report, once a start on each GPU has found everything in the pack."""
    report = torchext.prebuild(source, archs, directory / "model.pack", codegen="triton", **options)
    parsed = parse_source(source, SourceOptions.parse(**options))
    for start in start_from(open_pack(report.output), parsed, parse_archs(archs)):
        assert start.stats.details == ()
        assert min(start.stats.hits, start.stats.graph_hits) > 0
    return report


def names(report):
    return [kernel.name for kernel in report.kernels]
