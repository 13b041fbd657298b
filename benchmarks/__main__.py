"""Prints every figure as a Markdown table, and draws the plot in the docs."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence

from absl import app, flags

from benchmarks import harness

SUITES = ("functions", "strategy", "growth", "rewrites", "saved_models", "packing", "multi_worker")
_ONLY = flags.DEFINE_list("only", [*SUITES, "plot"], "The suites to run.")
flags.register_validator(
    "only", lambda names: set(names) <= {*SUITES, "plot"}, f"Choose from {SUITES} and 'plot'."
)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}. Use --only.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in _ONLY.value:
        harness.in_fresh_process(harness.run_suite, name)


if __name__ == "__main__":
    app.run(main)
