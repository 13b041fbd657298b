"""The keyword arguments that every strategy of ours takes."""

from __future__ import annotations

import dataclasses
from typing import Any

from shared_vars.rewrite.options import Mode


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a strategy does beyond TensorFlow's. `StrategyMixin` describes each field."""

    merge: Mode
    like_one_device: bool
    sync_batch_norm: bool | None
    pack: bool
    step_written_for: str | None
    shard: bool

    def __post_init__(self) -> None:
        for name in ("like_one_device", "sync_batch_norm", "pack", "shard"):
            value = getattr(self, name)
            if not isinstance(value, bool) and (name, value) != ("sync_batch_norm", None):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if self.step_written_for not in (None, "one_device", "replicas"):
            raise ValueError(
                'step_written_for must be "one_device", "replicas" or None, '
                f"not {self.step_written_for!r}."
            )
        if self.shard and not (self.like_one_device and self.pack):
            raise ValueError("shard=True needs like_one_device=True and pack=True.")


def settings_of(strategy: Any) -> Settings | None:
    """The settings of one of our strategies, or None for any other strategy."""
    found = getattr(getattr(strategy, "extended", None), "_settings", None)
    return found if isinstance(found, Settings) else None
