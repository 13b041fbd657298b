"""Gives each file of a copy a mode that admits nobody whom its source kept out."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path

_ENTER = 0o1


class Permissions:
    """Modes for the files of one copy. The umask narrows them further.

    Args:
        staging: A new directory, whose group and access list the copy's files will inherit.
        target: The real path that the copy will have.
    """

    def __init__(self, staging: Path, target: Path) -> None:
        # With an access list, a file's group bits also apply to the users that the list names.
        self._group = None if _has_access_list(staging) else staging.stat().st_gid
        self._above_copy = set(target.parents)

    def mode_for(self, source: Path) -> int:
        """The mode for a copy of a file or directory. Its owner may always read and change it."""
        real = source.resolve()
        group, others = self._granted(real)
        # A private directory protects what is in it, and the copy may lie outside that directory.
        for directory in set(real.parents) - self._above_copy:
            to_group, to_others = self._granted(directory)
            group = group if to_group & _ENTER else 0
            others = others if to_others & _ENTER else 0
        return (0o700 | group << 3 | others) & (0o777 if real.is_dir() else 0o666)

    def _granted(self, path: Path) -> tuple[int, int]:
        """The permission bits that `path` gives to all of the copy's group, and to all others."""
        if _has_access_list(path):  # It may deny single users what the mode allows.
            return 0, 0
        status = path.stat()
        group, others = status.st_mode >> 3 & 0o7, status.st_mode & 0o7
        return (group, others) if status.st_gid == self._group else (group & others,) * 2


def _has_access_list(path: Path) -> bool:
    if sys.platform != "linux":
        return False
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError as error:
        if error.errno == errno.ENOTSUP:  # The file system has no such lists.
            return False
        raise
