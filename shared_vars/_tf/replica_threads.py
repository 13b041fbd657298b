"""Tells one call of `strategy.run` from another."""

from __future__ import annotations

import threading
from typing import Any

from tensorflow.python.distribute.mirrored_run import _MirroredReplicaThread


def current_run() -> Any:
    """An object that the replicas of one `run` share, or None outside a replica's thread."""
    thread = threading.current_thread()
    return thread.coord if isinstance(thread, _MirroredReplicaThread) else None
