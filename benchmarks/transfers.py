"""What crosses between four GPUs in a step of `fit`, counted in the graphs that the runtime runs.

EMULATED_GPUS=4 python -m tests.emulated_gpu -m benchmarks.transfers
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import shared_vars
from benchmarks import models
from tests.support import executed_nodes

MODELS: dict[str, Callable[[], keras.Model]] = {
    "16 normalizations": functools.partial(models.normalized, 16),
    "ResNet50": lambda: keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3)),
    "Transformer": functools.partial(models.transformer, 4),
}


class Counts(NamedTuple):
    """A collective counts as one transfer for each GPU that takes part.

    Attributes:
        copies: The tensors that one GPU sends to another.
        collectives: The collective ops of all GPUs.
        chain: The most transfers between GPUs that wait for one another.
        to_host: The tensors that a GPU sends to the host.
    """

    copies: int
    collectives: int
    chain: int
    to_host: int


def counted(nodes: Sequence[Any]) -> Counts:
    """`nodes` are those of all devices' graphs."""
    sends = {x.attr["tensor_name"].s: x for x in nodes if x.op in ("_Send", "_HostSend")}
    from_gpus = [x for x in sends.values() if b"GPU" in x.attr["send_device"].s]
    copies = [x for x in from_gpus if _leaves_for_a_gpu(x)]
    collectives = [x for x in nodes if x.op.startswith(("Collective", "Nccl"))]
    transfers = {(x.device, x.name) for x in (*copies, *collectives)}
    needs = {}
    for node in nodes:
        earlier = [(node.device, x.lstrip("^").partition(":")[0]) for x in node.input]
        if node.op in ("_Recv", "_HostRecv"):
            send = sends[node.attr["tensor_name"].s]
            earlier.append((send.device, send.name))
        needs[node.device, node.name] = [] if node.op == "NextIteration" else earlier
    chains: dict[Any, int] = {}
    unseen = list(needs)
    while unseen:
        waiting = [x for x in needs[unseen[-1]] if x in needs and x not in chains]
        if waiting:
            unseen += waiting
        else:
            key = unseen.pop()
            chains[key] = max((chains.get(x, 0) for x in needs[key]), default=0)
            chains[key] += key in transfers
    to_host = sum(b"GPU" not in x.attr["recv_device"].s for x in from_gpus)
    return Counts(len(copies), len(collectives), max(chains.values()), to_host)


def _leaves_for_a_gpu(send: Any) -> bool:
    target = send.attr["recv_device"].s
    return b"GPU" in target and target != send.attr["send_device"].s


def of_a_step(strategy: tf.distribute.Strategy, build: Callable[[], keras.Model]) -> Counts:
    with strategy.scope():
        model = build()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.AdamW(), loss, metrics=["accuracy"], jit_compile=False)
    batch = np.ones((8, *model.input_shape[1:]), "float32"), np.ones(8, "int32")
    batches = tf.data.Dataset.from_tensors(batch).repeat()
    model.fit(batches, steps_per_epoch=1, shuffle=False, verbose=0)
    iterator = iter(strategy.experimental_distribute_dataset(batches))
    return counted(executed_nodes(lambda: model.train_function(iterator)))


if __name__ == "__main__":
    print("| Model | Strategy | Copies | Collectives | Chain | To the host |\n" + "|---" * 6 + "|")
    for name in sys.argv[1:] or MODELS:
        for side, library in [("Ours", shared_vars), ("TensorFlow's", tf.distribute)]:
            counts = of_a_step(library.MirroredStrategy(), MODELS[name])
            print(f"| {name} | {side} |", " | ".join(map(str, counts)), "|", flush=True)
