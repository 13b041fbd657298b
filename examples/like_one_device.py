"""Trains one model three times: on one device, under TensorFlow's strategy and under ours.

The optimizer clips its gradients, and the last batch of each epoch is short.

    python examples/like_one_device.py --replicas=4 --plot=docs/like_one_device.png
"""

from __future__ import annotations

from collections.abc import Sequence

import common
import keras
import numpy as np
import tensorflow as tf
from absl import app, flags

import shared_vars

_EPOCHS = flags.DEFINE_integer("epochs", 12, "Passes over the data.", lower_bound=1)
_PLOT = flags.DEFINE_string("plot", None, "Where to save a plot of the loss. Needs matplotlib.")

BATCH_SIZE = 32
ROWS = 44 * BATCH_SIZE + 2  # Two rows are left over for the last batch.


def train(strategy: tf.distribute.Strategy, x: np.ndarray, y: np.ndarray) -> list[float]:
    """The loss of each epoch. Every run starts from the same weights and sees the same batches."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = keras.layers.Dense(64, "tanh")
        model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])
        model.compile(
            keras.optimizers.SGD(0.1, global_clipnorm=0.25),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
    history = model.fit(x, y, BATCH_SIZE, _EPOCHS.value, shuffle=False, verbose=0)
    return history.history["loss"]


def plot(losses: dict[str, list[float]], replicas: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = [
        {"color": "0.75", "linewidth": 6},
        {"color": "tab:red", "marker": "."},
        {"color": "tab:blue", "marker": "."},
    ]
    for (name, values), style in zip(losses.items(), styles):
        axes.plot(range(1, len(values) + 1), values, label=name, **style)
    axes.set_title(f"Digits on {replicas} replicas, with clipping and a short last batch")
    axes.set(xlabel="epoch", ylabel="training loss", ylim=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main(_: Sequence[str]) -> None:
    devices = common.devices()
    (x, y), _held_out = common.digits()
    strategies = {
        "one device": tf.distribute.get_strategy(),
        "tf.distribute.MirroredStrategy": tf.distribute.MirroredStrategy(devices),
        "shared_vars.MirroredStrategy": shared_vars.MirroredStrategy(devices),
    }
    losses = {name: train(strategy, x[:ROWS], y[:ROWS]) for name, strategy in strategies.items()}
    for name, values in losses.items():
        gap = np.abs(np.subtract(values, losses["one device"])).max()
        print(f"{name:32}last loss {values[-1]:.4f}, at most {gap:.1e} from one device's")
    if _PLOT.value:
        plot(losses, len(devices), _PLOT.value)


if __name__ == "__main__":
    app.run(main)
