"""Peak memory of two GPUs in a training step, with and without packing. Emulated GPUs will do:

EMULATED_GPUS=2 python -m tests.emulated_gpu -m benchmarks.gpu_memory
"""

from __future__ import annotations

import keras
import tensorflow as tf

import shared_vars
from benchmarks import harness, models

GPUS = ["GPU:0", "GPU:1"]


def peak_mib(side: str) -> float:
    """Summed over the GPUs, from the start of the process."""
    strategy = (shared_vars if side == "ours" else tf.distribute).MirroredStrategy(GPUS)
    with strategy.scope():
        model, optimizer = models.dense_stack(30, 80), keras.optimizers.Adam()
        if side == "packed":
            optimizer = shared_vars.packed(optimizer)
        optimizer.build(model.trainable_variables)

    def replica() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([8, 80])))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = tf.function(lambda: strategy.run(replica), autograph=False)
    for _ in range(5):
        step()
    return sum(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in GPUS) / 2**20


if __name__ == "__main__":
    peaks = harness.alternate(peak_mib, ("plain", "packed", "ours"), rounds=2)
    for side, case in [("packed", "`packed` under TensorFlow's strategy"), ("ours", "Ours")]:
        print(harness.Row(f"{case} / plain", peaks[side], peaks["plain"], "MiB"))
