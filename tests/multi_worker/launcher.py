"""Forks real worker processes from one that has imported TensorFlow but not started it.

That saves each worker the import. Unlike those of `multiprocessing`, these workers end as a script
does, with exit handlers and destructors, and that is part of what the tests check.
"""

import gc
import importlib
import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

import shared_vars

DEADLINE = 200  # Under the strategy's default timeout, so a timeout that is ignored fails the test.


def serve():
    """Starts a cluster for each line of input, and answers with its exit codes."""
    for module in ("keras", "tf_keras", "sonnet", "pytest", "hypothesis"):
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        pids = []
        for rank, config in request["workers"]:
            pids.append(os.fork())
            if pids[-1] == 0:
                return work(request, rank, config)
        print(json.dumps(wait(pids)), flush=True)


def work(request, rank, config):
    folder = Path(request["folder"])
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["TF_CONFIG"] = json.dumps(config)
    take_devices(rank, *request["devices"])
    program = getattr(importlib.import_module(request["module"]), request["function"])
    result = program(rank, **request["arguments"])
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(result))


def take_devices(rank, device_type, count):
    """Gives this worker's strategies `count` devices. Workers share GPUs if there are too few."""
    gpus = tf.config.list_physical_devices("GPU")
    mine = {(rank * count + i) % len(gpus) for i in range(count)} if device_type == "GPU" else ()
    tf.config.set_visible_devices([gpus[index] for index in sorted(mine)], "GPU")
    if device_type == "CPU" and count > 1:
        # TensorFlow gives a worker without accelerators one CPU, and has no setting for more.
        names = shared_vars.split_cpu(count)
        CollectiveAllReduceExtended._initialize_local_devices = lambda self, _, worker_device: (
            tuple(worker_device + name for name in names),
            "CPU",
        )


def wait(pids):
    """Waits for the workers that run. Kills those that froze themselves, or that hang."""
    codes, frozen = {}, set()
    deadline = time.monotonic() + DEADLINE
    while len(codes) + len(frozen) < len(pids) and time.monotonic() < deadline:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if pid == 0:
            time.sleep(0.05)
        elif os.WIFSTOPPED(status):
            frozen.add(pid)
        else:
            codes[pid] = os.waitstatus_to_exitcode(status)
    for pid in set(pids) - set(codes):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        codes[pid] = "frozen" if pid in frozen else "hung"
    return [codes[pid] for pid in pids]


if __name__ == "__main__":
    serve()
