"""Draws docs/latency.png: one call's latency against the number of variables."""

from __future__ import annotations

import pathlib
import statistics
from collections.abc import Iterator

from matplotlib.figure import Figure

from benchmarks import functions, harness, models
from benchmarks.harness import Row

VARIABLES = (2, 50, 100, 200, 400, 800)
LABELS = {
    "stock": "tf.function",
    "unmerged": "our dispatch, unmerged",
    "ours": "shared_vars.function",
    "frozen": "our dispatch, frozen graph",
}


def rows() -> Iterator[Row]:
    runs = []
    for count in VARIABLES:
        runs.append(harness.interleave(functions.contenders(models.dense_stack(count // 2)), 12))
        yield Row(f"{count} variables: `tf.function` / ours", runs[-1]["stock"], runs[-1]["ours"])

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for side, label in LABELS.items():
        quartiles = (statistics.quantiles([1000 * t for t in run[side]], n=4) for run in runs)
        low, middle, high = zip(*quartiles)
        axes.plot(VARIABLES, middle, marker="o", label=label)
        axes.fill_between(VARIABLES, low, high, alpha=0.2)
    axes.set(xlabel="variables (dense layers of width 16, batch 1, CPU)", ylabel="ms per call")
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(pathlib.Path(__file__).parent.parent / "docs" / "latency.png", dpi=110)
