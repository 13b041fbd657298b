"""A `BackupAndRestore`'s folder: Keras's files, and ours that say where in `fit` they were made.

They must all be of one moment. So a backup is first written to a subfolder, with its bookmark
last, and then moved into place. A restart finishes the move if the subfolder has a bookmark.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shared_vars._tf import keras_fit
from shared_vars.workers import files

_BOOKMARK, _NEXT = "bookmark.json", "next"


@dataclasses.dataclass(frozen=True)
class Bookmark:
    """What a restart needs that Keras's backup lacks.

    Attributes:
        epoch: The epoch to go on with.
        steps: How many of its steps are done.
        iterations: The optimizer's count, by which the bookmark knows its own backup.
        first_epoch: The epoch in which the data was first read.
        seed: The source of the seeds that the data was given.
        logs: Those of the last step.
        values: Those of the seed generators, the learning rate and the metrics.
        built_for: What the loss and the metrics need to make their variables before a step.
        ends: By epoch, how many steps each of the earlier ones had.
        callbacks: By key, what each of Keras's callbacks had counted.
        stopped: Whether `fit` was about to end early.
    """

    epoch: int
    steps: int
    iterations: int
    first_epoch: int
    seed: int
    logs: dict[str, Any]
    values: dict[str, list[Any]]
    built_for: dict[str, Any] = dataclasses.field(default_factory=dict)
    ends: dict[str, int] = dataclasses.field(default_factory=dict)
    callbacks: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    stopped: bool = False


def write(backup: Any, bookmark: Bookmark, weights: Mapping[str, Sequence[Any]], rank: int) -> None:
    """Replaces the backup. Lists of `weights` from earlier backups stay, unless they are given."""
    folder = _path(backup, _NEXT)
    with files.staged(folder, rank) as partial:
        keras_fit.back_up(backup, bookmark.epoch, partial)
        for key, arrays in weights.items():
            with tf.io.TFRecordWriter(os.path.join(partial, f"{key}.tfrecord")) as writer:
                for array in arrays:
                    writer.write(array.tobytes())
    text = json.dumps(dataclasses.asdict(bookmark))
    files.write(os.path.join(folder, _BOOKMARK), text.encode(), rank)
    finish(backup)


def finish(backup: Any) -> None:
    """Moves a complete new backup into place, or drops an incomplete one."""
    folder = _path(backup, _NEXT)
    if tf.io.gfile.exists(os.path.join(folder, _BOOKMARK)):
        for name in sorted(tf.io.gfile.listdir(folder), key=_BOOKMARK.__eq__):
            path = _path(backup, name)
            spare = keras_fit.spare_copies(backup).get(name)
            if spare and tf.io.gfile.exists(path):
                tf.io.gfile.rename(path, spare, overwrite=True)
            if not name.startswith("."):
                tf.io.gfile.rename(os.path.join(folder, name), path, overwrite=True)
    if tf.io.gfile.exists(folder):
        tf.io.gfile.rmtree(folder)


def read_bookmark(backup: Any) -> dict[str, Any] | None:
    """The attributes of the bookmark, if there is one."""
    path = _path(backup, _BOOKMARK)
    return json.loads(tf.io.read_file(path).numpy()) if tf.io.gfile.exists(path) else None


def read_weights(backup: Any, key: str, like: Sequence[Any]) -> list[Any]:
    records = tf.data.TFRecordDataset(_path(backup, f"{key}.tfrecord")).as_numpy_iterator()
    return [np.frombuffer(x, array.dtype).reshape(array.shape) for x, array in zip(records, like)]


def _path(backup: Any, name: str) -> str:
    return os.path.join(backup.backup_dir, name)
