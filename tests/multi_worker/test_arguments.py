"""What the constructor does before it joins a cluster, and without one."""

import json
import math
import os
import socket

import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.support import Job, assert_close, error_of


@pytest.mark.parametrize(
    ("timeout", "error"),
    [
        *((value, ValueError) for value in (0, -1, math.nan, math.inf)),
        *((value, TypeError) for value in (None, "5", True)),
    ],
)
def test_a_bad_timeout_is_refused(timeout, error):
    with pytest.raises(error, match="timeout must be"):
        shared_vars.MultiWorkerMirroredStrategy(timeout=timeout)


TASK = '"task": {"type": "worker", "index": 0}'
WORKERS = '["127.0.0.1:1", "127.0.0.1:2"]'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'{{"Cluster": {{"worker": {WORKERS}}}, {TASK}}}', "no 'cluster', only 'Cluster', 'task'"),
        (f"{{'cluster': {{'worker': {WORKERS}}}}}", "not JSON"),
        ("", "not JSON"),
        (WORKERS, "must be a JSON object"),
        (f'{{"cluster": {{}}, {TASK}}}', "addresses of each job"),
        (f'{{"cluster": {{"workers": {WORKERS}}}, {TASK}}}', "the job 'workers'"),
        (f'{{"cluster": {{"worker": "127.0.0.1:1"}}, {TASK}}}', "a list of addresses"),
        (f'{{"cluster": {{"worker": ["127.0.0.1:1,127.0.0.1:2"]}}, {TASK}}}', "'host:port'"),
        (f'{{"cluster": {{"worker": [], "worker": []}}, {TASK}}}', "'worker' twice"),
        (f'{{"cluster": {{"worker": {WORKERS}}}, "Task": {{}}}}', "needs a 'task'"),
        (f'{{"cluster": {{"chief": ["127.0.0.1:1"]}}, {TASK}}}', "no such job"),
    ],
)
def test_a_mistyped_tf_config_is_refused(monkeypatch, text, cause):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ValueError, match=f"TF_CONFIG is wrong.*{cause}"):
        shared_vars.MultiWorkerMirroredStrategy()


@pytest.mark.filterwarnings("ignore:TensorFlow found no GPU")
def test_without_a_cluster_the_process_is_the_only_worker(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    job = Job(shared_vars.MultiWorkerMirroredStrategy())
    assert_close(job.train(range(3)), Job(tf.distribute.get_strategy()).train(range(3)))
    assert shared_vars.check_replicas(job.model)


def make_mistakes(rank):
    config = json.loads(os.environ["TF_CONFIG"])
    own, other = config["cluster"]["worker"]

    def attempt(workers=(own, other), index=0, **options):
        task = {"type": "worker", "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        return error_of(lambda: shared_vars.MultiWorkerMirroredStrategy(**options))

    errors = {
        "merge": attempt(merge="sometimes"),
        "index": attempt(index=2),
        "no port": attempt([own, "localhost"]),
        "twice": attempt([own, own]),
    }
    with socket.create_server(("127.0.0.1", int(own.partition(":")[2]))):
        errors["taken"] = attempt()
    tf.zeros(1)
    errors["late"] = attempt()
    return errors


@pytest.fixture(scope="module")
def mistakes(run_cluster):
    return run_cluster(make_mistakes, absent=[1])[0]


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("merge", "ValueError", "sometimes"),
        ("index", "ValueError", "is worker 2, but the cluster has no such task"),
        ("no port", "ValueError", "'host:port', not 'localhost'"),
        ("twice", "ValueError", "an address of its own"),
        ("taken", "OSError", "cannot listen on port"),
        ("late", "RuntimeError", "at program startup"),
    ],
)
def test_a_mistake_is_named_without_waiting_for_the_others(mistakes, case, kind, words):
    assert mistakes[case][0] == kind
    assert words in mistakes[case][1]
