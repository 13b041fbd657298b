"""Trains a recommender whose table is cut among the devices. The ratings are made up."""

from __future__ import annotations

import common
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import shared_vars

_EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the data.", lower_bound=1)
_ROWS = flags.DEFINE_integer("rows", 2**18, "Users and items in the table.", lower_bound=1000)
_SHARD = flags.DEFINE_bool("shard", True, "Keep one part of the table on each device.")
_ACTIVE, _PAIRS, _HELD_OUT = 600, 22_000, 2_000


def ratings() -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a user and an item, from all over the table, and whether their tastes agree."""
    random = np.random.default_rng(0)
    ids = random.choice(_ROWS.value, _ACTIVE, replace=False).astype("int32")
    tastes = random.normal(size=(_ACTIVE, 2))
    users, items = random.integers(0, _ACTIVE // 2, (2, _PAIRS)) + np.array([[0], [_ACTIVE // 2]])
    liked = (tastes[users] * tastes[items]).sum(axis=1, keepdims=True) > 0
    return np.stack([ids[users], ids[items]], axis=1), liked.astype("float32")


def main(_: list[str]) -> None:
    devices = common.devices()
    strategy = shared_vars.MirroredStrategy(devices, shard=_SHARD.value)
    pairs, liked = ratings()
    keras.utils.set_random_seed(0)

    with strategy.scope():
        pair = keras.Input((2,), dtype="int32")
        vectors = keras.layers.Embedding(_ROWS.value, 32, name="vectors")(pair)
        model = keras.Model(pair, keras.layers.Dot(1)([vectors[:, 0], vectors[:, 1]]))
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.05), loss, jit_compile=False)

    training = pairs[_HELD_OUT:], liked[_HELD_OUT:]
    model.fit(*training, batch_size=2_000, epochs=_EPOCHS.value, verbose=2)
    print(f"\n{shared_vars.packing_report(model)}")
    for gpu in (device for device in devices if "GPU" in device):
        print(f"Peak of {gpu}: {tf.config.experimental.get_memory_info(gpu)['peak'] >> 20} MiB")
    scores = model.predict(pairs[:_HELD_OUT], batch_size=_HELD_OUT, verbose=0)
    print(f"\nHeld-out accuracy: {((scores > 0) == liked[:_HELD_OUT]).mean():.1%}")


if __name__ == "__main__":
    app.run(main)
