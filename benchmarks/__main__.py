"""Prints every figure as a Markdown table, and draws the plot in the docs."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Sequence

from absl import app, flags

from benchmarks import harness

SUITES = (
    "fit",
    "start_up",
    "xla",
    "functions",
    "strategy",
    "growth",
    "rewrites",
    "saved_models",
    "packing",
    "sharding",
    "multi_worker",
    "plot",
)
_ONLY = flags.DEFINE_list("only", list(SUITES), "The suites to run.")
_ONEDNN = flags.DEFINE_enum(
    "onednn", "both", ["on", "off", "both"], "The state of oneDNN, on which the ratios depend."
)
_ROUNDS = flags.DEFINE_float(
    "rounds", 1.0, "The share of the usual rounds to run: 0.3 is quick and rough.", lower_bound=0
)
flags.register_validator("only", lambda names: set(names) <= set(SUITES), f"Choose from {SUITES}.")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}. Use --only.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    version = importlib.metadata.version
    print(
        f"{harness.processor()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"TensorFlow {version('tensorflow')}, Keras {version('keras')}",
        flush=True,
    )
    for name in _ONLY.value:
        # The plot that remains is that of the last state, and the docs show it with oneDNN off.
        for state in ["on", "off"] if _ONEDNN.value == "both" else [_ONEDNN.value]:
            harness.configure(state, _ROUNDS.value)
            harness.in_fresh_process(harness.run_suite, name)


if __name__ == "__main__":
    app.run(main)
