"""Writes a SavedModel so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf import message

from shared_vars._tf import saved_model_internals
from shared_vars._tf.saved_model_internals import SavedModel
from shared_vars.saved_models import contents, locating, reading
from shared_vars.saved_models.errors import SavedModelError, one_line
from shared_vars.saved_models.permissions import Permissions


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


class Staged(NamedTuple):
    """A copy that does not have its name yet, and the source's paths that it lacks, with why."""

    directory: str
    left_out: dict[pathlib.Path, str]


@contextlib.contextmanager
def staged(model: SavedModel, source: reading.SourceModel, destination: str) -> Iterator[Staged]:
    """Writes `model` and the other files of `source` inside a hidden, private directory.

    The copy moves to `destination` if the block succeeds, and is removed otherwise.
    """
    graph = _serialized(model)
    target = pathlib.Path(os.path.realpath(destination))
    nearest = next(parent for parent in target.parents if parent.exists())
    # A server that watches the parent for numbered versions ignores this name.
    staging = nearest / f".shared-vars-partial-{uuid.uuid4().hex[:12]}"
    copy = staging / "model"
    try:
        with _explained(destination):
            found = contents.of(source)
            staging.mkdir(0o700)
            _write(graph, source, found.copied, copy, Permissions(staging, target))
        yield Staged(str(copy), found.left_out)
        check_destination(destination)
        with _explained(destination):
            target.parent.mkdir(parents=True, exist_ok=True)
            copy.rename(target)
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


def _write(
    graph: bytes,
    source: reading.SourceModel,
    paths: list[pathlib.Path],
    copy: pathlib.Path,
    permissions: Permissions,
) -> None:
    top = pathlib.Path(source.directory)

    def new_file(name: str | pathlib.Path, like: pathlib.Path) -> pathlib.Path:
        (copy / name).touch(permissions.mode_for(like), exist_ok=False)
        return copy / name

    copy.mkdir(permissions.mode_for(top))
    for path in paths:
        if (top / path).is_dir():
            (copy / path).mkdir(permissions.mode_for(top / path))
        else:
            shutil.copyfile(top / path, new_file(path, top / path))
    new_file(locating.BINARY, pathlib.Path(source.file)).write_bytes(graph)
    if (top / contents.FINGERPRINT).is_file():
        fingerprint = saved_model_internals.fingerprint(str(copy))
        new_file(contents.FINGERPRINT, top / contents.FINGERPRINT).write_bytes(fingerprint)
    for path in (*copy.rglob("*"), copy):
        _flush(path)


def _flush(path: pathlib.Path) -> None:
    """After a power cut, the rename must not have reached the disk before the contents."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
