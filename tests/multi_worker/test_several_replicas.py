"""Workers that have several devices each."""

import pytest

import shared_vars
from tests.multi_worker.support import Job, assert_close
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
