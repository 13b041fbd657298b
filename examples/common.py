"""The devices, the data and the comparison that the examples use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import flags, logging
from sklearn import datasets

import shared_vars

_REPLICAS = flags.DEFINE_integer(
    "replicas", 2, "Logical devices to make when there are not several GPUs.", lower_bound=2
)

Rows = tuple[np.ndarray, np.ndarray]


def devices() -> list[str]:
    """Every GPU. A lone GPU, or else the CPU, is split into logical devices."""
    logging.set_verbosity(logging.WARNING)  # TensorFlow would log each reduction twice.
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) == 1:
        part = tf.config.LogicalDeviceConfiguration(memory_limit=512)
        tf.config.set_logical_device_configuration(gpus[0], [part] * _REPLICAS.value)
    if gpus:
        names = [device.name for device in tf.config.list_logical_devices("GPU")]
    else:
        names = shared_vars.split_cpu(_REPLICAS.value)
    print("Devices:", ", ".join(names))
    return names


def digits() -> tuple[Rows, Rows]:
    """1,440 training rows and 357 held-out rows of 8x8 handwritten digits.

    The data is by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn
    ships it.
    """
    pixels, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    pixels, labels = (pixels[order] / 16).astype("float32"), labels[order].astype("int32")
    return (pixels[:1440], labels[:1440]), (pixels[1440:], labels[1440:])


def compare(train: Callable[[Any], list[float]], title: str, plot: str | None) -> None:
    """Prints the losses that `train` gives on one device and under both strategies.

    `plot` is where to save a plot of them. `title` has a `{}` for the number of replicas.
    """
    names = devices()
    strategies = {
        "one device": tf.distribute.get_strategy(),
        "tf.distribute.MirroredStrategy": tf.distribute.MirroredStrategy(names),
        "shared_vars.MirroredStrategy": shared_vars.MirroredStrategy(names),
    }
    losses = {name: train(strategy) for name, strategy in strategies.items()}
    for name, values in losses.items():
        gap = np.abs(np.subtract(values, losses["one device"])).max()
        print(f"{name:32}last loss {values[-1]:.4f}, at most {gap:.1e} from one device's")
    if plot:
        _plot(losses, title.format(len(names)), plot)


def _plot(losses: dict[str, list[float]], title: str, path: str) -> None:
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
    axes.set_title(title)
    axes.set(xlabel="epoch", ylabel="training loss", ylim=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
