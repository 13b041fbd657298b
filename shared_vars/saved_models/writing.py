"""Writes a SavedModel so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator

from google.protobuf import message

from shared_vars._tf import saved_model_internals
from shared_vars._tf.saved_model_internals import SavedModel
from shared_vars.saved_models import locating, reading
from shared_vars.saved_models.errors import SavedModelError, one_line

_FINGERPRINT = "fingerprint.pb"


def check_destination(destination: str, *sources: str) -> None:
    """Raises unless `destination` is free, and outside all of `sources`."""
    if os.path.lexists(os.path.abspath(destination)):
        raise SavedModelError(f"{destination} already exists. Remove it, or name a new directory.")
    locating.check_restorable(os.path.realpath(destination))
    for source in sources:
        if pathlib.Path(os.path.realpath(destination)).is_relative_to(os.path.realpath(source)):
            raise SavedModelError(
                f"{destination} lies inside {source}, which is never changed. "
                "Name a directory outside it."
            )


@contextlib.contextmanager
def staged(model: SavedModel, source: str, destination: str) -> Iterator[str]:
    """Writes `model` and the other files of `source` to a hidden directory, and yields its path.

    That directory becomes `destination` if the block succeeds, and is removed otherwise.
    """
    graph = _serialized(model)
    target = pathlib.Path(os.path.realpath(destination))
    nearest = next(parent for parent in target.parents if parent.exists())
    # A server that watches the parent for numbered versions ignores this name.
    staging = nearest / f".shared-vars-partial-{uuid.uuid4().hex[:12]}"
    try:
        with _explained(destination):
            _write(graph, pathlib.Path(source), staging)
        yield str(staging)
        check_destination(destination)
        with _explained(destination):
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _explained(destination: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        file = str(error.filename or "")
        where = f" ({file})" if file and not (error.filename2 or "-partial-" in file) else ""
        raise SavedModelError(f"Cannot write {destination}: {one_line(error)}{where}.") from error


def _serialized(model: SavedModel) -> bytes:
    too_large = reading.too_large("The merged graph")
    try:
        graph: bytes = model.SerializeToString(deterministic=True)
    except (message.EncodeError, ValueError) as error:
        raise too_large from error
    if len(graph) > reading.LARGEST_GRAPH:
        raise too_large
    return graph


def _write(graph: bytes, source: pathlib.Path, staging: pathlib.Path) -> None:
    replaced = {source / name for name in (*locating.GRAPH_FILES, _FINGERPRINT)}
    paths = [path for path in _contents(source, frozenset()) if path not in replaced]
    staging.mkdir()
    for path in paths:
        # Neither takes the source's permissions, which may be read-only.
        if path.is_dir():
            (staging / path.relative_to(source)).mkdir()
        else:
            shutil.copyfile(path, staging / path.relative_to(source))
    (staging / locating.BINARY).write_bytes(graph)
    if (source / _FINGERPRINT).exists():
        (staging / _FINGERPRINT).write_bytes(saved_model_internals.fingerprint(str(staging)))
    for path in (*_contents(staging, frozenset()), staging):
        _flush(path)


def _contents(directory: pathlib.Path, above: frozenset[pathlib.Path]) -> Iterator[pathlib.Path]:
    """All that is under a directory, parents first. Links are followed, so a copy stands alone."""
    real = directory.resolve()
    if real in above:
        raise OSError(f"the link {directory} leads to a directory that holds it")
    for path in sorted(directory.iterdir()):
        yield path
        if path.is_dir():
            yield from _contents(path, above | {real})


def _flush(path: pathlib.Path) -> None:
    """After a power cut, the rename must not have reached the disk before the contents."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
