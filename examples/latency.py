"""Inference latency under `tf.function` and `shared_vars.function`, and what was merged."""

from __future__ import annotations

import statistics
import timeit

import keras
import tensorflow as tf
from absl import app, flags

import shared_vars

_LAYERS = flags.DEFINE_integer("layers", 200, "Dense layers of width 16.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Rounds of 50 calls each.", lower_bound=1)
_MERGE = flags.DEFINE_enum("merge", "auto", ["auto", "all", "off"], "What to merge.")


def main(_: list[str]) -> None:
    # TensorFlow puts the variables on the first GPU, if there is one.
    layers = [keras.layers.Dense(16, "tanh") for _ in range(_LAYERS.value)]
    model, x = keras.Sequential([keras.Input((16,)), *layers]), tf.ones([1, 16])
    plain = tf.function(model)
    merged = shared_vars.function(model, merge=_MERGE.value)

    print(shared_vars.explain(merged, x), end="\n\n")
    print("Same result:", bool(tf.reduce_all(plain(x) == merged(x))))
    ratios = []
    for number in range(1, _ROUNDS.value + 1):
        before, after = (
            1000 * timeit.timeit(lambda fn=fn: fn(x).numpy(), number=50) / 50
            for fn in (plain, merged)
        )
        ratios.append(before / after)
        print(f"Round {number}: tf.function {before:.2f} ms, merged {after:.2f} ms", flush=True)
    print(f"Speed-up: {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    app.run(main)
