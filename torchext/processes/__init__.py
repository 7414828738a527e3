"""The one way to start a child, hear from it, time it out and end it. None outlives this process."""

from torchext.processes.child import Child, ask, report_to, send
from torchext.processes.scratch import Scratch
from torchext.processes.supervision import (
    fill_standard_streams,
    job_count,
    process_fields,
    stop_children,
    usable_cores,
)
from torchext.processes.tools import first_lines, keep_tools_loaded, run_tool

__all__ = [
    "Child",
    "Scratch",
    "ask",
    "fill_standard_streams",
    "first_lines",
    "job_count",
    "keep_tools_loaded",
    "process_fields",
    "report_to",
    "run_tool",
    "send",
    "stop_children",
    "usable_cores",
]
