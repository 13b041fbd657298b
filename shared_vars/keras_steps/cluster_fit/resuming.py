"""Makes the backups of `fit`, and has a restart go on as if nothing had happened.

Left alone, Keras would begin an interrupted epoch again, with weights that have seen some of it,
and with callbacks, random draws and an order of rows that start afresh.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from shared_vars._tf import keras_fit
from shared_vars.keras_steps import building
from shared_vars.keras_steps.cluster_fit import backups, callback_state
from shared_vars.keras_steps.cluster_fit.backups import Bookmark
from shared_vars.keras_steps.cluster_fit.stopping import Flags
from shared_vars.workers import model_state
from shared_vars.workers.peers import Peers

_DOING = "starting fit"


class Resuming(keras.callbacks.Callback):
    """Listed after the program's callbacks, which may load a state. All workers make it at once.

    Attributes:
        initial_epoch: The chief's argument of `fit`.
        any_backs_up: Whether some worker has a `BackupAndRestore`.
        first: A callback to list before all others.
    """

    def __init__(self, peers: Peers, callbacks: Sequence[Any], initial_epoch: int) -> None:
        super().__init__()
        self._peers, self._callbacks = peers, callback_state.by_key(callbacks)
        self._backups = [x for x in callbacks if isinstance(x, keras.callbacks.BackupAndRestore)]
        for backup in self._backups:
            backups.finish(backup)
        reads = self._backups and peers.roster.rank == 0
        mine = {
            "initial_epoch": initial_epoch,
            "seed": peers.seeds.getrandbits(62),
            "schedule": [backup.save_freq for backup in self._backups],
            "restores": any(map(keras_fit.has_backup, self._backups)),
            "bookmark": backups.read_bookmark(self._backups[0]) if reads else None,
        }
        chief, *_ = everyone = peers.exchange("fit", mine, _DOING, patient=True)
        self.initial_epoch = self._first_epoch = self._epoch = chief["initial_epoch"]
        self.any_backs_up = any(each["schedule"] for each in everyone)
        self._one_schedule = all(each["schedule"] == chief["schedule"] for each in everyone)
        self._any_restores = any(each["restores"] for each in everyone)
        self._chief_restores = chief["restores"]
        self._bookmark = Bookmark(**chief["bookmark"]) if chief["bookmark"] else None
        self._seed = self._bookmark.seed if self._bookmark else chief["seed"]
        peers.seeds.seed(self._seed)

        self._steps = 0
        self._logs: dict[str, Any] = {}
        self._ends: dict[str, int] = {}
        self._due: list[Any] = []
        self._written: dict[tuple[int, str], Any] = {}
        self.first = keras.callbacks.LambdaCallback(
            on_train_begin=self._build_optimizer, on_epoch_end=self._complete_logs
        )

    @contextlib.contextmanager
    def in_charge(self, model: Any) -> Iterator[None]:
        """For the call of `fit`. A backup waits until all callbacks have seen its step or epoch."""
        with contextlib.ExitStack() as stack:
            # Keras would start the model's next `fit` at the restored epoch too.
            stack.callback(keras_fit.set_restored_epoch, model, keras_fit.restored_epoch(model))
            for backup in self._backups:
                notify = functools.partial(self._due.append, backup)
                stack.enter_context(keras_fit.deferring(backup, notify))
            if self._chief_restores:
                rank = self._peers.roster.rank
                stack.enter_context(
                    callback_state.logs_continued(self._callbacks, self._bookmark, rank)
                )
            yield

    def on_train_begin(self, logs: Any = None) -> None:
        model, mark = self.model, self._bookmark
        model_state.take_chiefs(self._peers, model, keras_fit.optimizer_variables(model))
        epoch = self._peers.exchange("epoch", keras_fit.restored_epoch(model), _DOING)[0]
        keras_fit.set_restored_epoch(model, epoch)
        self._first_epoch = epoch or self.initial_epoch
        if not mark or (mark.epoch, mark.iterations) != (self._first_epoch, self._iterations()):
            self._bookmark = None  # It was for another backup than the one that has been loaded.
            return
        self._first_epoch, self._ends = mark.first_epoch, mark.ends
        ends = [mark.ends.get(str(each)) for each in range(mark.first_epoch, mark.epoch)]
        keras_fit.fast_forward(keras_fit.running_loops()[0].epochs, ends, mark.steps)
        for key, counts in mark.callbacks.items():
            weights = self._chiefs_weights(key) if counts.get("has_weights") else None
            if key in self._callbacks:
                callback_state.restore(self._callbacks[key], counts, weights)
        if mark.stopped:
            keras_fit.set_restored_epoch(model, sys.maxsize)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._steps, self._logs = epoch, 0, {}
        self._go_to_bookmark()

    def on_train_end(self, logs: Any = None) -> None:
        self._go_to_bookmark()  # The restart may have had no epoch left.

    def _go_to_bookmark(self) -> None:
        mark, self._bookmark = self._bookmark, None
        if mark:
            self._steps, self._logs = mark.steps, mark.logs
            building.build(self.model, mark.built_for)
            for kind, variables in self._unsaved().items():
                if kind in mark.values:
                    _restore(kind, variables, mark.values[kind])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps, self._logs = batch + 1, logs or {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._ends[str(epoch)] = self._steps
        self._epoch, self._steps, self._logs = epoch + 1, 0, {}

    def back_up(self, agreed: Flags) -> None:
        """Makes the backups that are due, or all of them if the workers are about to exit."""
        due = list(self._backups if agreed.terminate else self._due)
        self._due.clear()
        if not (due or agreed.terminate):
            return
        unsaved = self._unsaved()
        if not (agreed.terminate or self._one_schedule):
            unsaved.pop("metrics", None)  # Reading one is a sum, which needs all workers.
        bookmark = Bookmark(
            epoch=self._epoch,
            steps=self._steps,
            iterations=self._iterations(),
            first_epoch=self._first_epoch,
            seed=self._seed,
            logs={name: np.asarray(value).tolist() for name, value in self._logs.items()},
            values={
                kind: [np.asarray(variable.numpy()).tolist() for variable in variables]
                for kind, variables in unsaved.items()
            },
            built_for=building.built_for(self.model),
            ends=self._ends,
            callbacks={key: callback_state.counts(each) for key, each in self._callbacks.items()},
        )
        for backup in due:
            # A program that keeps its backup may be run again to train for longer.
            stopped = agreed.stop and backup.delete_checkpoint
            mark = dataclasses.replace(bookmark, stopped=stopped)
            backups.write(backup, mark, dict(self._new_weights(backup)), self._peers.roster.rank)

    def _new_weights(self, backup: Any) -> Iterator[tuple[str, Any]]:
        """The best weights that callbacks have taken since this backup was last written."""
        for key, callback in self._callbacks.items():
            weights = callback_state.best_weights(callback)
            if weights is not None and self._written.get((id(backup), key)) != callback.best_epoch:
                self._written[id(backup), key] = callback.best_epoch
                yield key, weights

    def _chiefs_weights(self, key: str) -> list[Any]:
        weights = self.model.get_weights()
        if self._peers.roster.rank == 0:
            weights = backups.read_weights(self._backups[0], key, like=weights)
        reads = [functools.partial(np.asarray, array) for array in weights]
        for at, value in self._peers.from_chief(reads, _DOING, patient=True):
            weights[at] = value
        return weights

    def _build_optimizer(self, logs: Any) -> None:
        """Every worker must make the variables that `BackupAndRestore` is about to make on some."""
        optimizer = self.model.optimizer
        if self._any_restores and optimizer is not None and not optimizer.built:
            optimizer.build(self.model.trainable_variables)

    def _complete_logs(self, epoch: int, logs: dict[str, Any]) -> None:
        """Keras has no logs for an epoch whose steps were all done before the restart."""
        for name, value in self._logs.items():
            logs.setdefault(name, value)

    def _iterations(self) -> int:
        optimizer = self.model.optimizer
        return 0 if optimizer is None else int(optimizer.iterations.numpy())

    def _unsaved(self) -> dict[str, list[Any]]:
        """The variables that a backup leaves out, or that the start of an epoch sets anew."""
        model = self.model
        weights = set(map(id, model.weights))
        unsaved = {
            "seeds": [variable for variable in model.variables if id(variable) not in weights]
        }
        if self._steps:
            rate = getattr(model.optimizer, "learning_rate", None)
            unsaved["rate"] = [rate] if isinstance(rate, keras.Variable) else []
            unsaved["metrics"] = model.metrics_variables
        return unsaved


def _restore(kind: str, variables: Sequence[Any], values: Sequence[Any]) -> None:
    if len(variables) != len(values):
        warnings.warn(
            f"The backup has {len(values)} variables for the model's {kind}, which now have "
            f"{len(variables)}, so they start afresh. A layer or metric that only your own step "
            "uses must be built before `fit` to be restored.",
            stacklevel=2,
        )
        return
    for variable, value in zip(variables, values):
        keras_fit.set_value(variable, np.array(value, variable.dtype))
