"""A worker that is missing, short, gone or dead gives the others an error, never a hang."""

import os
import pathlib
import signal
import threading
import time

import pytest
import tensorflow as tf

import shared_vars
from shared_vars import packed
from tests.multi_worker.support import Job, assert_equal, error_of
from tests.support import needs_late_threads

TIMEOUT = 10  # Long enough for healthy workers on a busy machine.
SHORT_TIMEOUT = 3  # For workers that are known to be in step.


def reduce(strategy):
    return strategy.reduce("SUM", strategy.run(lambda: tf.identity(1.0)), axis=None)


def impatient():
    """A strategy with a short timeout, made once all workers have had time to arrive."""
    reduce(shared_vars.MultiWorkerMirroredStrategy())
    return shared_vars.MultiWorkerMirroredStrategy(timeout=SHORT_TIMEOUT)


def make_variable(strategy, **arguments):
    with strategy.scope():
        tf.Variable(0.0, **arguments)


def arrive(rank, timeout):
    return error_of(lambda: shared_vars.MultiWorkerMirroredStrategy(timeout=timeout))


@pytest.mark.parametrize(("size", "absent"), [(2, 0), (2, 1), (3, 0), (3, 2)])
def test_a_worker_that_never_arrives_is_named(run_cluster, size, absent):
    results = run_cluster(arrive, size=size, absent=[absent], timeout=1)
    for rank in set(range(size)) - {absent}:
        kind, message = results[rank]
        assert kind == "UnavailableError"
        assert message.startswith(f"worker {rank} waited 1 s and could not reach ")
        assert f"worker {absent} at 127.0.0.1:" in message


def build_fewer(rank, short):
    strategy = impatient()

    def program():
        with strategy.scope():
            tf.Variable(0.0, name="shared")
            if rank != short:
                tf.Variable(tf.zeros((2, 3)), name="extra")
        reduce(strategy)

    return error_of(program)


@pytest.mark.parametrize("short", [0, 1])
def test_a_worker_that_trains_with_fewer_variables_fails_everyone(run_cluster, short):
    for kind, message in run_cluster(build_fewer, short=short):
        assert kind == "UnavailableError"
        assert "variable 2, 'extra' with shape (2, 3) and dtype float32" in message
        assert f"worker {short} has not done the same in {SHORT_TIMEOUT} s" in message


def exit_early(rank, leaver, crash):
    strategy = impatient()
    if rank == leaver:
        if crash:
            raise KeyError("no such file")
        return None
    making = error_of(lambda: make_variable(strategy, name="extra"))
    return making, error_of(lambda: reduce(strategy)), tf.reduce_sum([1, 2]).numpy()


@pytest.mark.parametrize(("leaver", "crash"), [(0, True), (1, False)])
def test_a_worker_that_exits_fails_the_others(run_cluster, leaver, crash):
    results = run_cluster(exit_early, leaver=leaver, crash=crash, endings={leaver: int(crash)})
    making, reducing, own_work = results[1 - leaver]
    assert own_work == 3
    assert making[0] == reducing[0] == "UnavailableError"
    assert "'extra'" in making[1]
    assert f"worker {leaver} has exited" in reducing[1]
    assert ("KeyError: 'no such file'" in reducing[1]) == crash


def fall_silent(rank, victim, how):
    """No reduction has run, so the survivor has no connection whose loss would tell it."""
    strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=TIMEOUT)
    with pytest.raises(tf.errors.OpError):
        make_variable(strategy)  # Both workers have started by the time that it is made.
        if rank == victim:
            os.kill(os.getpid(), how)
        reduce(strategy)
    return "caught"


@pytest.mark.parametrize(
    ("victim", "how"), [(1, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)]
)
def test_a_worker_that_dies_or_freezes_fails_the_others(run_cluster, victim, how):
    ending = "frozen" if how == signal.SIGSTOP else -how
    results = run_cluster(fall_silent, victim=victim, how=how, endings={victim: ending})
    assert results[1 - victim] == "caught"


def train_with_checkpoints(rank, folder, victim=None, fatal_step=None):
    job = Job(shared_vars.MultiWorkerMirroredStrategy(), rank, packed)
    checkpoint = tf.train.Checkpoint(model=job.model, optimizer=job.optimizer)
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    manager.restore_or_initialize()
    first = int(job.optimizer.iterations.numpy())
    try:
        for step in range(first, 12):
            if (rank, step) == (victim, fatal_step):
                os.kill(os.getpid(), signal.SIGKILL)
            job.train([step])
            if rank == 0 and step % 3 == 2:
                manager.save()
    except tf.errors.OpError:
        return first, None
    return first, job.model.get_weights()


def test_a_restart_after_each_kill_ends_on_the_weights_of_an_unbroken_run(run_cluster, tmp_path):
    (_, unbroken), _ = run_cluster(train_with_checkpoints, folder=str(tmp_path / "unbroken"))
    folder = str(tmp_path / "broken")
    for victim, fatal_step, resumed_at in [(1, 5, 0), (0, 8, 3)]:
        results = run_cluster(
            train_with_checkpoints,
            folder=folder,
            victim=victim,
            fatal_step=fatal_step,
            endings={victim: -signal.SIGKILL},
        )
        assert results[1 - victim] == (resumed_at, None)
    for first, weights in run_cluster(train_with_checkpoints, folder=folder):
        assert first == 6
        assert_equal(weights, unbroken)


def after_the_main_thread(rank, folder):
    def work():
        threading.main_thread().join()
        strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=60)
        with strategy.scope():
            weight = tf.Variable(2.0 + rank)
        step = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: weight * 1), None))
        pathlib.Path(folder, str(rank)).write_text(str(float(step())))

    threading.Thread(target=work).start()


@needs_late_threads
def test_a_cluster_starts_in_threads_that_outlive_the_main_ones(run_cluster, tmp_path):
    run_cluster(after_the_main_thread, size=3, folder=str(tmp_path))
    assert [(tmp_path / str(rank)).read_text() for rank in range(3)] == ["6.0"] * 3


def read_in_a_trace(rank, flag):
    reduce(shared_vars.MultiWorkerMirroredStrategy())
    strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=SHORT_TIMEOUT, give_up_after=4)

    def batches():
        yield [1.0, 2.0]
        while rank == 1 and not os.path.exists(flag):
            time.sleep(0.1)
        yield [3.0, 4.0]

    rows = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec([2]))
    iterator = iter(strategy.experimental_distribute_dataset(rows))
    read = tf.function(lambda: [next(iterator) for _ in range(2)], autograph=False)
    error = error_of(read)
    pathlib.Path(flag).touch()
    return error


def test_a_traced_read_gives_up_on_a_worker_whose_generator_is_stuck(run_cluster, tmp_path):
    (_, message), _ = run_cluster(read_in_a_trace, flag=str(tmp_path / "gave up"))
    assert "worker 0 has waited 4 s for worker 1, which may be stuck" in message
