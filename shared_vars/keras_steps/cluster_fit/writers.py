"""Lets one worker write each file, whether the workers share a folder or have a disk each.

Each worker leaves a marker beside the file. Of those that see each other's markers, the first
writes. The others still run the callback, because it keeps counts and may read a variable that is a
sum over all workers, but they write to a scratch folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import keras_fit
from shared_vars.workers.peers import Peers

_DOING = "choosing who writes the callbacks' files"
_FILES = {keras.callbacks.ModelCheckpoint: "filepath", keras.callbacks.CSVLogger: "filename"}
_FOLDERS = {keras.callbacks.BackupAndRestore: "backup_dir", keras.callbacks.TensorBoard: "log_dir"}


@contextlib.contextmanager
def one_for_each_folder(peers: Peers, callbacks: Sequence[Any]) -> Iterator[Any]:
    """Diverts the callbacks whose files another worker writes. Gives a callback to list last."""
    diverted = _written_by_others(peers, [each for each in callbacks if _attribute(each)])
    with contextlib.ExitStack() as stack:
        checkpoints = []
        for callback in diverted:
            scratch = tempfile.mkdtemp(prefix="shared_vars_")
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            stack.enter_context(keras_fit.replaced(callback, _paths_in(scratch, callback)))
            if isinstance(callback, keras.callbacks.ModelCheckpoint):
                checkpoints.append(scratch)
        yield _Emptying(checkpoints)


def _attribute(callback: Any) -> str | None:
    kinds = {**_FILES, **_FOLDERS}
    return next((name for kind, name in kinds.items() if isinstance(callback, kind)), None)


def _written_by_others(peers: Peers, callbacks: Sequence[Any]) -> list[Any]:
    token = uuid.uuid4().hex
    markers = {_marker(callback, token) for callback in callbacks}
    with contextlib.ExitStack() as stack:
        for marker in markers:
            tf.io.gfile.makedirs(os.path.dirname(marker))
            tf.io.write_file(marker, "")
            stack.callback(tf.io.gfile.remove, marker)
        earlier = peers.exchange("markers", token, _DOING, patient=True)[: peers.roster.rank]
        found = [c for c in callbacks if any(tf.io.gfile.exists(_marker(c, t)) for t in earlier)]
        peers.exchange("markers seen", None, _DOING)
    # A folder must not be listed, or deleted with a backup, while it has markers.
    peers.exchange("markers gone", None, _DOING)
    return found


def _marker(callback: Any, token: str) -> str:
    """A path that is the same file for two workers just if their callbacks write the same files."""
    attribute = str(_attribute(callback))
    folder, name = os.fspath(getattr(callback, attribute)), ""
    if attribute in _FILES.values():
        # A checkpoint's path may have fields, such as the epoch, in the names of its folders.
        path, folder = folder, os.path.dirname(folder.partition("{")[0])
        name = path[len(folder) :].lstrip("/" + os.sep)
    digest = hashlib.sha256(f"{attribute}/{name}".encode()).hexdigest()[:16]
    return os.path.join(folder or os.curdir, f".shared_vars_{digest}_{token}")


def _paths_in(scratch: str, callback: Any) -> dict[str, str]:
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return keras_fit.backup_paths(callback, scratch)
    attribute = str(_attribute(callback))
    if attribute in _FOLDERS.values():
        return {attribute: scratch}
    return {attribute: os.path.join(scratch, os.path.basename(getattr(callback, attribute)))}


class _Emptying(keras.callbacks.Callback):
    """Keeps checkpoints that nobody will read from piling up."""

    def __init__(self, folders: Sequence[str]) -> None:
        super().__init__()
        self._folders = folders

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for folder in self._folders:
            for name in os.listdir(folder):
                os.remove(os.path.join(folder, name))
