"""A build's report stays short, however large the job."""

from pathlib import Path
from traceback import FrameSummary

from torchext.building.report import BuildReport, KernelReport, RunReport, SliceReport
from torchext.cli.build import lines
from torchext.gpu.reads import note_on_read
from torchext.sandbox.access import Refusal


def shown(kernels=(), notes=(), **more):
    report = BuildReport(
        ("mi300x",), ("gfx942",), "triton", kernels, 0, notes, None, Path("cache"), 1, **more
    )
    return [" ".join(line.split()) for line in lines(report)]


def test_kernels_beyond_the_first_few_share_a_row():
    slices = {"gfx942": SliceReport(1024, "triton", True)}
    kernels = [KernelReport(f"k{number // 2}", "", slices, {}) for number in range(60)]
    assert shown(kernels)[9:12] == ["k8 2 2.0 KiB", "21 more, which --json lists 42 42.0 KiB", ""]
    assert shown(kernels[:20])[10] == "k9 2 2.0 KiB"


def test_floats_that_are_read_outside_compiled_code_are_counted():
    compiled = [FrameSummary("eval_frame.py", 1, "compile_wrapper")]
    reads = [("log", [], True), ("if", [], False), ("save", [], True), ("forward", compiled, True)]
    notes = [line for line in shown(notes=[note_on_read(*each) for each in reads]) if line.startswith("note")]
    assert [" ".join(note.split()[1:3]) for note in notes] == ["if depends", "forward depends", "2 lines"]


def test_ports_where_nothing_listened_share_a_line():
    refused = [Refusal(f"127.0.0.1:{port}", f"127.0.0.1:{port}", is_vacant=port > 1) for port in (1, 2, 3)]
    assert [line for line in shown(runs=[RunReport("mi300x", 1, 1, refused=refused)]) if "127" in line] == [
        "refused: 127.0.0.1:1; --allow-host 127.0.0.1:1 lets it read and write there",
        "no server at: 127.0.0.1:2, 127.0.0.1:3",
    ]
