"""Keras callbacks. Importing this module imports Keras."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, Literal

import tensorflow as tf

from shared_vars.checks import replica_check

_ACTIONS = ("raise", "stop", "warn")


class CheckReplicas(tf.keras.callbacks.Callback):
    """Runs `check_replicas` on the model and its optimizer after every epoch of `fit`.

    List it before a callback that saves the model, so that a fault is raised before it is saved.

    >>> callback = CheckReplicas(every_n_batches=100, action="warn")
    >>> callback.report is None
    True

    Args:
        every_n_batches: Also checks whenever an epoch has gone on for this many more batches.
        action: What a fault does: "raise" a RuntimeError, warn and "stop" training, or only "warn".
        tolerance: As for `check_replicas`.
        ignore: As for `check_replicas`.

    Attributes:
        report: The latest check's report.
    """

    def __init__(
        self,
        every_n_batches: int | None = None,
        *,
        action: Literal["raise", "stop", "warn"] = "raise",
        tolerance: float = 0.0,
        ignore: Any = (),
    ) -> None:
        super().__init__()
        if every_n_batches is not None:
            if isinstance(every_n_batches, bool) or not isinstance(every_n_batches, int):
                raise TypeError(f"every_n_batches must be an integer, not {every_n_batches!r}.")
            if every_n_batches < 1:
                raise ValueError(f"every_n_batches must be 1 or more, not {every_n_batches}.")
        if action not in _ACTIONS:
            raise ValueError(f"action must be one of {_ACTIONS}, not {action!r}.")
        replica_check.check_tolerance(tolerance)
        self.report: replica_check.ReplicaReport | None = None
        self._every = every_n_batches
        self._action = action
        self._tolerance = tolerance
        self._ignore = list(ignore) if isinstance(ignore, Iterator) else ignore
        self._epoch = 0
        self._checked_at = 0
        self._stopped = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._checked_at, self._stopped = epoch + 1, 0, False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With `steps_per_execution`, `batch` advances by more than one.
        if self._every is not None and batch + 1 - self._checked_at >= self._every:
            self._checked_at = batch + 1
            self._check(f"batch {batch + 1} of epoch {self._epoch}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._stopped:
            self._check(f"epoch {epoch + 1}")

    def _check(self, moment: str) -> None:
        self.report = replica_check.check_replicas(
            self.model, tolerance=self._tolerance, ignore=self._ignore
        )
        if self.report:
            return
        message = f"After {moment}, {self.report}"
        if self._action == "raise":
            raise RuntimeError(message)
        if self._action == "stop":
            self.model.stop_training = self._stopped = True
        warnings.warn(message, RuntimeWarning, stacklevel=2)
