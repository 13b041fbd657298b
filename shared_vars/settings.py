"""The keyword arguments that every strategy of ours takes."""

from __future__ import annotations

import dataclasses
from typing import Any

from shared_vars.rewrite.options import Mode, checked_mode


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a strategy does beyond TensorFlow's. `StrategyMixin` describes each field."""

    merge: Mode
    like_one_device: bool
    sync_batch_norm: bool | None
    pack: bool
    step_written_for: str | None
    shard: bool

    @classmethod
    def of(
        cls,
        merge: Mode,
        like_one_device: bool,
        sync_batch_norm: bool | None,
        pack: bool | None,
        step_written_for: str | None,
        shard: bool,
    ) -> Settings:
        """Checks the arguments. If None, `pack` follows `like_one_device`."""
        switches = {
            "like_one_device": like_one_device,
            "sync_batch_norm": False if sync_batch_norm is None else sync_batch_norm,
            "pack": like_one_device if pack is None else pack,
            "shard": shard,
        }
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if step_written_for not in (None, "one_device", "replicas"):
            raise ValueError(
                'step_written_for must be "one_device", "replicas" or None, '
                f"not {step_written_for!r}."
            )
        pack = switches["pack"]
        if shard and not (like_one_device and pack):
            raise ValueError("shard=True needs like_one_device=True and pack=True.")
        return cls(
            checked_mode(merge),
            like_one_device,
            sync_batch_norm,
            pack,
            step_written_for,
            shard,
        )


def settings_of(strategy: Any) -> Settings | None:
    """The settings of one of our strategies, or None for any other strategy."""
    found = getattr(getattr(strategy, "extended", None), "_settings", None)
    return found if isinstance(found, Settings) else None
