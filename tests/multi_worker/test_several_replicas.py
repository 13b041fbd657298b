"""Workers that have several devices each."""

import pytest

import shared_vars
from tests.multi_worker.launcher import take_devices
from tests.multi_worker.support import Job, assert_close, error_of
from tests.support import DEVICE_TYPE, mirrored


def train(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    names = [device.rpartition("device:")[2] for device in strategy.extended.worker_devices]
    return names, strategy.num_replicas_in_sync, Job(strategy, seed=rank).train(range(3))


@pytest.mark.quick
def test_two_workers_with_two_replicas_each_train_like_one_device(run_cluster):
    expected = Job(mirrored(1)).train(range(3))
    for names, replicas, weights in run_cluster(train, replicas=2):
        assert (names, replicas) == ([f"{DEVICE_TYPE}:0", f"{DEVICE_TYPE}:1"], 4)
        assert_close(weights, expected)


def start_with_more_devices(rank):
    take_devices(rank, "CPU", 1 + rank)
    return error_of(shared_vars.MultiWorkerMirroredStrategy)


def test_workers_with_different_numbers_of_devices_are_told_at_once(run_cluster):
    for kind, message in run_cluster(start_with_more_devices):
        assert kind == "ValueError"
        assert "worker 0 has 1 CPU, worker 1 has 2 CPUs" in message
