"""Trains a digit classifier with Keras `fit` on several devices."""

from __future__ import annotations

import common
import keras
import tensorflow as tf
from absl import app, flags

import shared_vars

_EPOCHS = flags.DEFINE_integer("epochs", 15, "Passes over the data.", lower_bound=1)
_MERGE = flags.DEFINE_enum("merge", "auto", ["auto", "all", "off"], "What to merge.")
_PACK = flags.DEFINE_bool("pack", True, "Pack small variables, and give each an owner.")


def main(_: list[str]) -> None:
    strategy = shared_vars.MirroredStrategy(common.devices(), merge=_MERGE.value, pack=_PACK.value)
    (pixels, labels), held_out = common.digits()
    keras.utils.set_random_seed(0)

    with strategy.scope():
        hidden = [keras.layers.Dense(96, "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        optimizer = keras.optimizers.Adam(0.002)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    forward = tf.function(lambda x: strategy.run(model, (x,)))
    print(shared_vars.explain(forward, pixels[:1]), end="\n\n")

    model.fit(pixels, labels, batch_size=48, epochs=_EPOCHS.value, verbose=2)
    print(f"\n{shared_vars.packing_report(model)}")
    predicted = model.predict(held_out[0], batch_size=len(held_out[0]), verbose=0).argmax(1)
    print(f"\nHeld-out accuracy: {(predicted == held_out[1]).mean():.1%}")


if __name__ == "__main__":
    app.run(main)
