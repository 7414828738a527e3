"""A run's results as Markdown tables and a plot."""

import os
import platform
import re
import statistics
from pathlib import Path

from torchext.compiler.toolchain import find_toolchain
from torchext.targets.installed import local_software

STARTS = "Starts, in seconds"


def markdown(results):
    rows = [
        {
            "Work": each.work,
            "Peer": each.peer,
            "torchext": f"{statistics.median(each.ours):.3g} {each.unit}",
            "The peer": f"{statistics.median(each.theirs):.3g} {each.unit}",
            "Ratio (range)": f"{each.ratio:.2f} ({min(each.ratios):.2f} to {max(each.ratios):.2f})",
            "Target": ""
            if each.target is None
            else f"{each.target:.3g}, {'met' if each.ratio >= each.target else 'missed'}",
        }
        for each in results.comparisons
    ]
    tables = {"Beside the peers": rows, **results.tables}
    return (
        "\n".join(
            [_machine(), *(f"\n## {title}\n\n{_table(rows)}" for title, rows in tables.items() if rows)]
        )
        + "\n"
    )


def plot(results, path):
    from matplotlib.figure import Figure

    shown = results.comparisons[::-1]
    figure = Figure(figsize=(11, 1.2 + 0.42 * len(shown)), layout="constrained")
    axes, places = figure.add_subplot(xscale="log"), range(len(shown))
    spread = [
        [each.ratio - min(each.ratios) for each in shown],
        [max(each.ratios) - each.ratio for each in shown],
    ]
    axes.errorbar(
        [each.ratio for each in shown], places, xerr=spread, fmt="o", capsize=3, label="median and range"
    )
    axes.plot([each.target for each in shown], places, "|", color="crimson", markersize=14, label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(places, [f"{each.work}\nagainst {each.peer}" for each in shown], fontsize=8)
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.set_xlabel("the peer's cost over torchext's (higher is better)")
    axes.legend()
    figure.savefig(path, dpi=110)


def plot_starts(rows, path):
    """The README's chart."""
    from matplotlib.figure import Figure

    titles = {"smollm2": "SmolLM2-135M, one call", "training": "A 24-layer Llama, one training step"}
    models = [*dict.fromkeys(row["Model"] for row in rows)]
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        times = {row["Start"]: row["Whole process"] for row in rows[::-1] if row["Model"] == model}
        colours = ["#1f6fb2" if "pack" in start else "#a6a6a6" for start in times]
        axes.bar_label(axes.barh([*times], [*times.values()], color=colours), fmt="%.1f s", padding=3)
        axes.set_title(titles[model], fontsize=10, loc="left")
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Seconds from the process's start to its first result, on a stand-in for a node", fontsize=9
    )
    figure.savefig(path, dpi=110)


def _machine():
    builds, toolchain = local_software(), find_toolchain()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}; "
        f"Python {platform.python_version()}, torch {builds.torch}, Triton {builds.triton.split()[0]}, "
        f"{toolchain.producer if toolchain else 'no clang'}."
    )


def _table(rows):
    def cell(value):
        return (
            f"{value:.3g}"
            if isinstance(value, float) and value < 100
            else f"{value:,.0f}"
            if isinstance(value, float)
            else str(value)
        )

    lines = [
        [name.replace("_", " ") for name in rows[0]],
        ["---"] * len(rows[0]),
        *(map(cell, row.values()) for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
