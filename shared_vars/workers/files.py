"""Writes files under another name and then renames them, so that none is ever half written.

Several workers may write the same path at once. They need not know of each other.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

# Readers start from these files, so they appear after those that they refer to.
_INDEXES = (".weights.json", "config.json", "saved_model.pb")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(path: str | os.PathLike[str], rank: int) -> Iterator[str]:
    """Gives a path to write instead of `path`, as a file or as a folder, with any files beside it.

    What was written takes its place if the block succeeds. A folder keeps its other files.

    Args:
        path: A local path, or a URL that `tf.io.gfile` knows.
        rank: This worker's. It removes what it had left behind when it was last killed.
    """
    path = os.fspath(path).rstrip("/") or "/"
    name = os.path.basename(path if "://" in path else os.path.abspath(path))
    prefix = f".shared_vars_partial_{zlib.crc32(os.fsencode(name)):08x}_{rank}_"
    if "://" in path:
        with tempfile.TemporaryDirectory() as local:
            yield os.path.join(local, name)
            _upload(Path(local), path[: -len(name)], prefix)
        return

    target = Path(os.path.realpath(path))
    # A folder may be a mount point, which cannot be replaced, or renamed into from outside.
    folder = target if target.is_dir() else target.parent
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(f"{prefix}*"):
        shutil.rmtree(left, ignore_errors=True)
    staging = Path(tempfile.mkdtemp(prefix=prefix, dir=folder))
    try:
        yield str(staging / name)
        for written in filter(Path.is_file, staging.rglob("*")):
            with written.open("rb+") as file:  # The rename must not reach the disk first.
                os.fsync(file.fileno())
        if folder == target and (staging / name).is_dir():
            moves = [(new, target / new.name) for new in _in_order(staging / name)]
        else:
            moves = [(x, target if x.name == name else folder / x.name) for x in _in_order(staging)]
        for new, old in moves:
            _replace(new, old)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write(path: str, data: bytes, rank: int) -> None:
    with staged(path, rank) as partial:
        Path(partial).write_bytes(data)


def _in_order(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda path: path.name.endswith(_INDEXES))


def _replace(new: Path, old: Path) -> None:
    """A folder that is replaced ends up beside `new`."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(old, new)
    while True:
        try:
            new.replace(old)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        if _exchanged(new, old):
            return
        with contextlib.suppress(FileNotFoundError):  # Another worker has just moved it aside.
            old.rename(Path(tempfile.mkdtemp(dir=new.parent), old.name))


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _upload(local: Path, folder: str, prefix: str) -> None:
    """`folder` ends in a slash."""
    tf.io.gfile.makedirs(folder)
    for path in _in_order(local):
        if path.is_dir():
            _upload(path, f"{folder}{path.name}/", prefix)
        else:
            tf.io.gfile.copy(str(path), folder + prefix + path.name, overwrite=True)
            tf.io.gfile.rename(folder + prefix + path.name, folder + path.name, overwrite=True)
