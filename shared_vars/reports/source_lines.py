"""Finds the line of the user's code that made an op."""

from __future__ import annotations

import os
import sys
from typing import Any

_FRAMEWORKS = ("keras", "shared_vars", "sonnet", "tensorflow", "tf_keras")


def framework_files(op: Any) -> list[tuple[str | None, Any]]:
    """The frames that made `op`, innermost first, each with its file's place in a framework.

    That is a path such as "keras/losses/loss.py", or None for a file of the user's.
    """
    folders = {
        os.path.dirname(sys.modules[name].__file__ or "") + os.sep: name
        for name in _FRAMEWORKS
        if name in sys.modules
    }
    library = os.path.dirname(os.__file__) + os.sep
    found = []
    for frame in reversed(list(op.traceback or ())):
        if frame.filename.startswith(library) and "-packages" not in frame.filename:
            continue
        folder = next((x for x in folders if frame.filename.startswith(x)), None)
        path = folder and f"{folders[folder]}/{frame.filename[len(folder) :]}".replace(os.sep, "/")
        found.append((path and path.replace("/src/", "/", 1), frame))
    return found


def users_line(op: Any) -> str:
    """Such as "train.py:31 in train_step"."""
    frame = next((frame for path, frame in framework_files(op) if path is None), None)
    return (
        ""
        if frame is None
        else f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}"
    )
