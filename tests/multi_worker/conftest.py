"""Runs a function on a cluster of worker processes on the loopback interface."""

import atexit
import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.multi_worker.support import free_addresses
from tests.support import DEVICE_TYPE, devices


@functools.cache
def _started_launcher():
    """One for the whole process, however many modules import the fixtures."""
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.multi_worker.launcher"],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(_end, process)
    return process


def _end(process):
    with process, contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def launcher():
    return _started_launcher()


@pytest.fixture(scope="session")
def run_cluster(launcher, tmp_path_factory):
    """Calls `program(rank, **arguments)` in each worker, and returns the results by rank.

    Each worker has `replicas` devices of the type under test, which its strategies use.
    `absent` ranks are never started. `endings` maps a rank to its exit code, if that is not 0.
    """

    def run(program, *, size=2, replicas=1, chief=False, absent=(), endings=None, **arguments):
        devices(replicas)  # Skips the test if the machine has too few.
        addresses = free_addresses(size)
        jobs = {"chief": addresses[:1], "worker": addresses[1:]} if chief else {"worker": addresses}
        tasks = [{"type": job, "index": i} for job in jobs for i in range(len(jobs[job]))]
        ranks = [rank for rank in range(size) if rank not in absent]
        folder = tmp_path_factory.mktemp("cluster")
        request = {
            "module": program.__module__,
            "function": program.__name__,
            "arguments": arguments,
            "devices": (DEVICE_TYPE, replicas),
            "folder": str(folder),
            "workers": [(rank, {"cluster": jobs, "task": tasks[rank]}) for rank in ranks],
        }
        print(json.dumps(request), file=launcher.stdin, flush=True)
        codes = json.loads(launcher.stdout.readline())
        logs = "\n".join(f"Rank {r}:\n{(folder / f'{r}.log').read_text()}" for r in ranks)
        assert codes == [(endings or {}).get(rank, 0) for rank in ranks], logs
        paths = [folder / f"{rank}.pickle" for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    return run
