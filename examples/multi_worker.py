"""Trains on scikit-learn's digits with several worker processes.

Run it plainly, and it starts the workers on this machine. Run it with TF_CONFIG set, and it is one
worker of that cluster. With --checkpoints, a second run goes on from where the first one stopped.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from absl import app, flags, logging

WORKERS = flags.DEFINE_integer("workers", 2, "How many local workers to start.", lower_bound=1)
EPOCHS = flags.DEFINE_integer("epochs", 20, "Passes over the training rows.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 32, "Rows for each replica in a step.", lower_bound=1)
TIMEOUT = flags.DEFINE_float("timeout", 300, "Seconds to wait for the other workers.")
CHECKPOINTS = flags.DEFINE_string("checkpoints", None, "A folder for backups, shared or not.")

HELD_OUT = 360


def tf_config(addresses: Sequence[str], index: int) -> str:
    """All workers get the same cluster, and each gets its own index."""
    task = {"type": "worker", "index": index}
    return json.dumps({"cluster": {"worker": list(addresses)}, "task": task})


def launch() -> int:
    """Runs this script once for each worker, and returns an exit code."""
    print("On a real cluster, run one of these on each machine:")
    hosts = [f"host{index}.example.com:2222" for index in range(WORKERS.value)]
    for index in range(WORKERS.value):
        print(f"  TF_CONFIG='{tf_config(hosts, index)}' python {sys.argv[0]}")

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in hosts]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    print(f"\nStarting local workers at {', '.join(addresses)}", flush=True)
    with contextlib.ExitStack() as stack:
        workers = []
        for index, devices in enumerate(share_gpus(WORKERS.value)):
            config = tf_config(addresses, index)
            environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": devices}
            worker = subprocess.Popen([sys.executable, *sys.argv], env=environment)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            workers.append(worker)
        codes = [worker.wait() for worker in workers]
    return int(any(codes))


def share_gpus(workers: int) -> list[str]:
    """A GPU for each local worker if there are enough, and otherwise none for any."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    except FileNotFoundError:
        listing = ""
    gpus = [str(index) for index in range(listing.count("GPU "))]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return gpus[:workers] if len(gpus) >= workers else [""] * workers


def train() -> None:
    """One worker's part."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # The launcher has no need of these, and they are slow to import.
    import keras
    import numpy as np
    import tensorflow as tf
    from sklearn.datasets import load_digits

    import shared_vars

    # The strategy must come before any other use of TensorFlow.
    strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=TIMEOUT.value)
    is_chief = strategy.extended.should_checkpoint
    global_batch = BATCH.value * strategy.num_replicas_in_sync

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype("float32"), y[order]

    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(5e-3), loss, metrics=["accuracy"])

    # From here on it is the program for one device, except that only the chief prints.
    rows = tf.data.Dataset.from_tensor_slices((x[HELD_OUT:], y[HELD_OUT:]))
    batches = rows.shuffle(len(rows)).batch(global_batch)
    callbacks = []
    if CHECKPOINTS.value:
        callbacks = [keras.callbacks.BackupAndRestore(CHECKPOINTS.value, delete_checkpoint=False)]
    verbose = 2 if is_chief else 0
    model.fit(batches, epochs=EPOCHS.value, shuffle=False, callbacks=callbacks, verbose=verbose)

    _, accuracy = model.evaluate(x[:HELD_OUT], y[:HELD_OUT], global_batch, verbose=0)
    report = shared_vars.check_replicas(model)
    if is_chief:
        print(report)
        print(f"Held-out accuracy: {accuracy:.1%}")


def main(argv: Sequence[str]) -> int | None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    logging.set_verbosity(logging.WARNING)
    return train() if "TF_CONFIG" in os.environ else launch()


if __name__ == "__main__":
    app.run(main)
