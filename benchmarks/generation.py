"""Keras Hub's `generate` with a sharded GPT-2, from one prompt. It needs the `pretrained` extra.

With GPUs, which may be emulated, this counts memory and bytes. Without, it times logical CPUs:

EMULATED_GPUS=4 python -m tests.emulated_gpu -m benchmarks.generation
python -m benchmarks.generation
"""

from __future__ import annotations

import gc
import statistics
from typing import Any
from unittest import mock

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import harness
from tests import emulated_gpu

LENGTH, PROMPT = 64, 8


def gpt2(strategy: Any, quantized: str | None = None, xla: bool = False) -> Any:
    """Four blocks of width 512, with 50 MiB of weights."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        backbone = keras_hub.models.GPT2Backbone(1000, 4, 8, 512, 2048, max_sequence_length=128)
        model = keras_hub.models.GPT2CausalLM(backbone)
        if quantized:
            model.quantize(quantized)
        model.compile(sampler="greedy", jit_compile=xla)
    return model


def generate(model: Any, given: int = PROMPT) -> np.ndarray:
    positions = np.arange(LENGTH, dtype="int32")[None]
    prompt = {"token_ids": positions, "padding_mask": positions < given}
    return model.generate(prompt, stop_token_ids=None)["token_ids"]


def plain_update(tensor: tf.Tensor, start: Any, update: tf.Tensor) -> tf.Tensor:
    """Stands for XlaDynamicUpdateSlice, which emulated GPUs lack, on the axis of positions."""
    if update.shape[1] == tensor.shape[1]:
        return update
    positions = tf.reshape(tf.range(tensor.shape[1]), [-1, *[1] * (tensor.shape.rank - 2)])
    return tf.where(positions == start[1], update, tensor)


def on_gpus(quantized: str | None) -> tuple[float, float, float]:
    """The weights' MiB, the fullest GPU's peak, and the bytes between GPUs for each token."""
    gpus = [device.name for device in tf.config.list_logical_devices("GPU")]
    model = gpt2(shared_vars.MirroredStrategy(gpus, shard=True), quantized)
    size = sum(np.prod(x.shape) * tf.as_dtype(x.dtype).size for x in model.weights)
    gc.collect()
    for gpu in gpus:
        tf.config.experimental.reset_memory_stats(gpu)
    moved = []
    with mock.patch.object(keras.ops, "slice_update", plain_update):
        for given in (PROMPT, PROMPT, LENGTH - 1):
            before = emulated_gpu.bytes_copied()[0]
            generate(model, given)
            moved.append(emulated_gpu.bytes_copied()[0] - before)
    peak = max(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in gpus)
    return size / 2**20, peak / 2**20, (moved[1] - moved[2]) / (LENGTH - 1 - PROMPT) / size


def on_cpus(xla: bool, devices: list[str]) -> str:
    ours = gpt2(shared_vars.MirroredStrategy(devices, shard=True), xla=xla)
    alone = gpt2(tf.distribute.get_strategy(), xla=xla)
    assert np.array_equal(generate(ours), generate(alone))
    calls = {"ours": lambda: generate(ours), "alone": lambda: generate(alone)}
    times = harness.interleave(calls, rounds=5)
    ratio = statistics.median(a / b for a, b in zip(times["ours"], times["alone"]))
    each = [f"{statistics.median(times[x]) / (LENGTH - PROMPT) * 1e3:.1f} ms" for x in calls]
    return f"| {'With' if xla else 'Without'} XLA | {' | '.join(each)} | {ratio:.2f}x |"


def main() -> None:
    if not tf.config.list_physical_devices("GPU"):
        devices = shared_vars.split_cpu(2)
        print("| Time for a token | Sharded on 2 CPUs | One device | Ratio |\n|---|---|---|---|")
        for xla in (False, True):
            print(on_cpus(xla, devices), flush=True)
        return
    print("| Weights | Peak of the fullest GPU | Bytes for a token / the weights' |\n|---|---|---|")
    for quantized in (None, "int8"):
        size, peak, share = harness.in_fresh_process(on_gpus, quantized)
        moved = "on the host" if quantized else f"{share:.2%}"  # Only XLA multiplies int8 on a GPU.
        print(f"| {quantized or 'float32'}, {size:.0f} MiB | {peak:.1f} MiB | {moved} |")


if __name__ == "__main__":
    main()
