"""A `fit` that is interrupted and started again is an unbroken run. One cluster runs all cases."""

import inspect
import itertools
import json
import multiprocessing
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import shared_vars
from shared_vars._tf import keras_fit
from tests.multi_worker.support import BATCH, assert_close, assert_equal, data

X, Y = data(3 * BATCH)
SCORES = [3.0, 1.0, 4.0, 5.0, 6.0, 7.0, 0.0]  # Early stopping ends the run before the last.
ROWS = tf.data.Dataset.from_tensor_slices


class CrashError(Exception):
    pass


class Run:
    """Starts `fit` afresh each time, but keeps the model and its traces, which saves time."""

    def __init__(self, strategy, rank, folder, **options):
        self.strategy, self.rank, self.folder = strategy, rank, folder
        with strategy.scope():
            layers = [keras.layers.Dropout(0.3, seed=1), keras.layers.Dense(1)]
            self.model = keras.Sequential([keras.Input((4,)), *layers])
            self.compile(**options)
            self.model.optimizer.build(self.model.trainable_variables)
        self.variables = [*self.model.variables, *self.model.optimizer.variables]
        self.start = [variable.numpy() for variable in self.variables]

    def compile(self, **options):
        optimizer = keras.optimizers.SGD(0.05, 0.9, use_ema=True, ema_momentum=0.5)
        self.model.compile(optimizer, "mse", metrics=["mae"], **options)

    def steps(self):
        return int(self.model.optimizer.iterations.numpy())

    def fault(self, kind, hook, steps):
        """A callback that strikes once, in `hook`, when so many steps are done."""
        pending = [True]

        def strike(*_, **__):
            if self.steps() == steps and pending and pending.pop():
                if kind == "crash":
                    raise CrashError
                if self.rank == self.strategy.num_replicas_in_sync - 1:
                    signal.raise_signal(signal.SIGTERM)

        return callbacks.LambdaCallback(**{hook: strike})

    def fit(self, name, batches, faults, anew=False, backup=(), **options):
        """Runs until `fit` returns. Gives where it was interrupted, and all that it leaves."""
        place, interruptions = self.folder / name, []
        place.mkdir(parents=True, exist_ok=True)
        while True:
            for variable, value in zip(self.variables, self.start):
                variable.assign(value)
            if anew:  # As in a new process, the optimizer and the metrics are not built.
                with self.strategy.scope():
                    self.compile()
            score = {"monitor": "score", "mode": "min"}
            every = [
                callbacks.LambdaCallback(on_epoch_end=lambda i, logs: logs.update(score=SCORES[i])),
                callbacks.BackupAndRestore(place / "backup", **dict(backup)),
                callbacks.LearningRateScheduler(lambda _, rate: rate * 0.8),
                callbacks.SwapEMAWeights(swap_on_epoch=True),
                callbacks.ModelCheckpoint(
                    place / "best.weights.h5", save_best_only=True, save_weights_only=True, **score
                ),
                callbacks.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2, **score),
                callbacks.CSVLogger(place / "log.csv"),
                callbacks.EarlyStopping(patience=4, restore_best_weights=True, **score),
                *faults,
            ]
            try:
                self.model.fit(batches(), None, None, 7, 0, every, shuffle=False, **options)
                break
            except (CrashError, SystemExit) as error:
                interruptions.append((getattr(error, "code", None), self.steps()))
        left = [x.numpy() for x in [*self.model.variables, *self.model.optimizer.variables]]
        self.model.load_weights(place / "best.weights.h5")
        log = np.genfromtxt(place / "log.csv", delimiter=",", skip_header=1)
        return interruptions, [*left, self.steps(), *self.model.get_weights()], [log]


def known_length():
    return ROWS((X, Y)).shuffle(len(X), seed=3).batch(BATCH)


def unknown_length():
    return ROWS((X, Y)).shuffle(len(X), seed=3).filter(lambda *_: True).batch(BATCH)


def endless():
    return ROWS((X, Y)).shuffle(len(X), seed=3).repeat().batch(5)


def failing_rename(name):
    """Stands for a kill between two of the renames that move a backup into place."""
    rename, calls = tf.io.gfile.rename, itertools.count()

    def fail_once(source, target, overwrite):
        if Path(target).name == name and next(calls) == 2:
            raise CrashError
        rename(source, target, overwrite)

    return mock.patch.object(tf.io.gfile, "rename", fail_once)


def restarts(strategy, rank, folder):
    """For each case, the result of the broken run and of the unbroken one."""
    run, found = Run(strategy, rank, folder), {}
    step, end, begin = "on_train_batch_end", "on_epoch_end", "on_epoch_begin"
    unbroken = run.fit("unbroken", known_length, [])
    # Within an epoch, at its last step, between epochs, and in the epoch that is stopped early.
    faults = [run.fault("term", *x) for x in [(step, 4), (step, 6), (end, 12), (end, 18)]]
    found["sigterm"] = run.fit("sigterm", known_length, faults), unbroken
    faults = [run.fault("crash", *x) for x in [(step, 5), (begin, 9), (step, 17)]]
    backup = {"save_freq": 2, "double_checkpoint": True}
    found["by steps"] = run.fit("by steps", known_length, faults, backup=backup), unbroken
    found["anew"] = run.fit("anew", known_length, [run.fault("term", step, 4)], True), unbroken

    run = Run(strategy, rank, folder, steps_per_execution=2)
    faults = [run.fault("term", end, 3), run.fault("crash", end, 12)]
    found["unknown"] = [run.fit(f"unknown {len(x)}", unknown_length, x) for x in (faults, [])]
    return found


def older_backup(strategy, rank, folder):
    """Earlier releases wrote Keras's two files, and a bookmark with these attributes."""
    run = Run(strategy, rank, folder)
    own, options = folder / f"older {rank}", {"epochs": 3, "shuffle": False, "verbose": 0}

    def fit(*more):
        for variable, value in zip(run.variables, run.start):
            variable.assign(value)
        run.model.fit(unknown_length(), callbacks=list(more), **options)
        return run.model.get_weights()

    with pytest.raises(SystemExit):
        fit(callbacks.BackupAndRestore(own), run.fault("term", "on_train_batch_end", 7))
    mark = json.loads((own / "bookmark.json").read_text())
    names = "epoch steps iterations first_epoch seed logs values built_for".split()  # noqa: SIM905
    (own / "bookmark.json").write_text(json.dumps({name: mark[name] for name in names}))
    restarted = fit(callbacks.BackupAndRestore(own))

    alive = []

    def use_a_child(*_):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(30)
        alive.append(child.exitcode)
        child.kill()

    fit(callbacks.BackupAndRestore(own), callbacks.LambdaCallback(on_train_begin=use_a_child))
    return restarted, fit(), alive


def unbuilt(strategy, rank, folder):
    """Only the chief backs up, and a model with a backup is built before its first step."""
    with strategy.scope():
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    backups = [] if rank else [callbacks.BackupAndRestore(folder / "unbuilt")]
    model.fit(known_length(), callbacks=backups, shuffle=False, verbose=0)
    return model.get_weights()


def worker(rank, folder):
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    return [job(strategy, rank, Path(folder)) for job in (restarts, older_backup, unbuilt)]


@pytest.fixture(scope="module")
def results(run_cluster, tmp_path_factory):
    return run_cluster(worker, folder=str(tmp_path_factory.mktemp("restarts")))


def assert_unbroken(broken, unbroken):
    assert unbroken[0] == []
    assert list(unbroken[2][0][:, 0]) == list(range(6))
    assert_equal(broken[1], unbroken[1])
    assert_close(broken[2], unbroken[2])


INTERRUPTIONS = {
    "sigterm": [(143, 5), (143, 6), (143, 12), (143, 18)],
    "by steps": [(None, 5), (None, 9), (None, 17)],
    "anew": [(143, 5)],
    "unknown": [(143, 3), (None, 12)],
}


@pytest.mark.parametrize("case", INTERRUPTIONS)
def test_weights_slots_checkpoint_and_log_are_those_of_an_unbroken_run(results, case):
    for found, _, _ in results:
        assert found[case][0][0] == INTERRUPTIONS[case]
        assert_unbroken(*found[case])


def test_a_backup_of_an_earlier_release_restores(results):
    for _, (restarted, unbroken, _), _ in results:
        assert_equal(restarted, unbroken)


def test_a_child_that_a_callback_forks_can_be_terminated_at_once(results):
    assert [codes for _, (_, _, codes), _ in results] == [[-signal.SIGTERM]] * 2


def test_all_workers_build_a_model_that_only_the_chief_backs_up(results):
    (_, _, chiefs), (_, _, others) = results
    assert len(chiefs) == 2
    assert_equal(others, chiefs)


@pytest.mark.quick
def test_keras_has_the_counts_that_a_backup_keeps():
    for kind, names in keras_fit.CALLBACK_COUNTS.items():
        classes = getattr(callbacks, kind).__mro__[:-1]
        source = "".join(map(inspect.getsource, classes))
        assert [name for name in names if f"self.{name} = " not in source] == [], kind


def only_worker(rank, folder):
    run = Run(shared_vars.MultiWorkerMirroredStrategy(), rank, Path(folder))
    found = [run.fit("unbroken", known_length, [])]
    found.append(run.fit("term", known_length, [run.fault("term", "on_train_batch_end", 4)]))
    for name in ("training_metadata.json", "bookmark.json"):
        with failing_rename(name):
            found.append(run.fit(name, known_length, []))
    faults = [run.fault("crash", "on_train_batch_end", 8)]
    repeated = [run.fit(f"endless {len(x)}", endless, x, steps_per_epoch=3) for x in (faults, [])]
    return found, repeated


def test_the_only_worker_restarts_too_and_from_a_backup_that_was_half_moved(run_cluster, tmp_path):
    (((unbroken, *broken), repeated),) = run_cluster(only_worker, size=1, folder=str(tmp_path))
    assert repeated[0][0] == [(None, 8)]
    assert_unbroken(*repeated)
    assert [each[0] for each in broken] == [[(143, 4)], [(None, 9)], [(None, 9)]]
    for each in broken:
        assert_unbroken(each, unbroken)


def terminate_outside_fit(rank):
    if rank == 1:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    strategy = shared_vars.MultiWorkerMirroredStrategy()
    strategy.reduce("SUM", strategy.run(lambda: tf.identity(1.0)), axis=None)
    time.sleep(1 - rank)  # The chief's death must not reach the other worker first.
    signal.raise_signal(signal.SIGTERM)


def test_sigterm_outside_fit_does_what_it_did_before_the_strategy_was_made(run_cluster):
    endings = {0: -signal.SIGTERM, 1: 7}
    assert run_cluster(terminate_outside_fit, endings=endings) == [None, None]
