"""Backs up in the middle of an epoch, and has the restart go on from that very step.

Left alone, Keras would begin the epoch again, with weights that have already seen a part of it.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from shared_vars._tf import keras_fit
from shared_vars.keras_steps import building
from shared_vars.keras_steps.cluster_fit.bookmark import Bookmark


class Resuming(keras.callbacks.Callback):
    """Listed after the callback that gives every worker the chief's state.

    Args:
        bookmark: The chief's, if it has one.
        seed: The source of the seeds that this `fit` gives its data.
        initial_epoch: The argument of `fit`.
        backups: This worker's `BackupAndRestore` callbacks.

    Attributes:
        first: A callback to list before all others.
    """

    def __init__(
        self, bookmark: Bookmark | None, seed: int, initial_epoch: int, backups: Sequence[Any]
    ) -> None:
        super().__init__()
        self._bookmark, self._seed, self._backups = bookmark, seed, backups
        self._first_epoch = self._epoch = initial_epoch
        self._steps = 0
        self._logs: dict[str, Any] = {}
        self.first = keras.callbacks.LambdaCallback(on_epoch_end=self._complete_logs)

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_epoch = keras_fit.restored_epoch(self.model) or self._first_epoch
        mark = self._bookmark
        if mark and (mark.epoch, mark.iterations) == (self._first_epoch, self._iterations()):
            self._first_epoch = mark.first_epoch
            epochs = keras_fit.running_loops()[0].epochs
            keras_fit.fast_forward(epochs, mark.epoch - mark.first_epoch, mark.steps)
        else:  # A later backup has replaced the one that it was for.
            self._bookmark = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._steps, self._logs = epoch, 0, {}
        mark, self._bookmark = self._bookmark, None
        if mark:
            self._steps, self._logs = mark.steps, mark.logs
            building.build(self.model, mark.built_for)
            for kind, variables in self._unsaved().items():
                _restore(kind, variables, mark.values[kind])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps, self._logs = batch + 1, logs or {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._steps, self._logs = epoch + 1, 0, {}

    def back_up(self) -> None:
        """All workers must call it, since reading a metric is a sum over them."""
        bookmark = Bookmark(
            epoch=self._epoch,
            steps=self._steps,
            iterations=self._iterations(),
            first_epoch=self._first_epoch,
            seed=self._seed,
            logs={name: np.asarray(value).tolist() for name, value in self._logs.items()},
            values={
                kind: [np.asarray(variable.numpy()).tolist() for variable in variables]
                for kind, variables in self._unsaved().items()
            },
            built_for=building.built_for(self.model),
        )
        for backup in self._backups:
            keras_fit.back_up(backup, self._epoch)
            bookmark.write(backup)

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
