"""What each merge mode asks of the rewrite."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

Mode = Literal["off", "auto", "all"]
MODES: tuple[Mode, ...] = ("off", "auto", "all")  # From the most cautious to the least.


def checked_mode(merge: Any) -> Mode:
    if not isinstance(merge, str) or merge not in MODES:
        raise ValueError(f"merge must be 'auto', 'all' or 'off', not {merge!r}.")
    return MODES[MODES.index(merge)]


@dataclasses.dataclass(frozen=True)
class Options:
    """How to rewrite.

    Attributes:
        merge: The mode.
        device_type: Where variables without a device will run.
        auto_clustering: Whether XLA will pick clusters to compile.
        salt: Goes into the names of new functions, to keep them apart from another rewrite's.
    """

    merge: Mode = "auto"
    device_type: str = "CPU"
    auto_clustering: bool = False
    salt: str = ""
