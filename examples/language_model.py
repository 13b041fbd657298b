"""Shards distilgpt2, fine-tunes it with LoRA, and generates text before and after.

In a clone, run `pip install ".[pretrained]"` first. The model, of 330 MB, is downloaded from
Hugging Face. The text that it learns is made up below.
"""

from __future__ import annotations

import common
import keras
import keras_hub
from absl import app, flags

import shared_vars

PRESET = flags.DEFINE_string("preset", "hf://distilbert/distilgpt2", "A Keras Hub preset.")
EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the text.", lower_bound=1)

LENGTH = 20  # Tokens.
PLACES = ["harbour", "market", "library", "bridge", "station", "garden", "castle", "school"]
WEATHERS = ["rain", "fog", "snow", "wind"]
TEXT = [
    f"The {place} report: {weather} at the {place} today, so the ferry stays home."
    for place in PLACES
    for weather in WEATHERS
]
PROMPTS = ["The museum report:", "The airport report:"]  # Neither place is in the text.


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(0)
    strategy = shared_vars.MirroredStrategy(common.devices(), shard=True)
    with strategy.scope():
        model = keras_hub.models.CausalLM.from_preset(PRESET.value)
        model.preprocessor.sequence_length = LENGTH
        model.backbone.enable_lora(rank=4)
        model.compile(keras.optimizers.Adam(0.01), sampler="greedy")

    print("Before:", *map(repr, model.generate(PROMPTS, max_length=LENGTH)), sep="\n  ")
    model.fit(TEXT, batch_size=8, epochs=EPOCHS.value, verbose=2)
    print("After:", *map(repr, model.generate(PROMPTS, max_length=LENGTH)), sep="\n  ")
    for device, held in shared_vars.packing_report(model).devices.items():
        print(f"{device} holds {held.weight_bytes / 2**20:.0f} MiB of weights.")


if __name__ == "__main__":
    app.run(main)
