"""The file beside a backup that says where in an epoch it was made."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

import tensorflow as tf

_NAME = "bookmark.json"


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
    """

    epoch: int
    steps: int
    iterations: int
    first_epoch: int
    seed: int
    logs: dict[str, Any]
    values: dict[str, list[Any]]
    built_for: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def read(backup: Any) -> dict[str, Any] | None:
        """The attributes of the bookmark in a `BackupAndRestore`'s folder, if there is one."""
        path = os.path.join(backup.backup_dir, _NAME)
        return json.loads(tf.io.read_file(path).numpy()) if tf.io.gfile.exists(path) else None

    def write(self, backup: Any) -> None:
        path = os.path.join(backup.backup_dir, _NAME)
        tf.io.write_file(f"{path}.partial", json.dumps(dataclasses.asdict(self)))
        tf.io.gfile.rename(f"{path}.partial", path, overwrite=True)
