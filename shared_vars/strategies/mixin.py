"""The class that turns one of TensorFlow's strategies into one of ours."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from shared_vars import collectives, shared_traces
from shared_vars._tf import distribute
from shared_vars.functions import function
from shared_vars.rewrite.options import MODES, Mode
from shared_vars.settings import Settings
from shared_vars.shared_traces.tracing_report import TracingReport
from shared_vars.sharing.report import SharingReport
from shared_vars.strategies import hooks


class StrategyMixin:
    """Gives a mirrored-style strategy checked sharing, the merged path and one device's training.

    List it before the strategy class. Other arguments than those below go on to that class.

    >>> class Central(StrategyMixin, tf.distribute.experimental.CentralStorageStrategy):
    ...     pass
    >>> Central(["CPU:0", "CPU:1"], merge="all").merge
    'all'

    Args:
        merge: "auto", "all" or "off", for every `tf.function` that uses the strategy's variables.
        like_one_device: Whether Keras 3 trains as it would on one device. False gives the numbers
            of TensorFlow's own strategy, and is then also the default of `pack`.
        sync_batch_norm: Whether every BatchNormalization takes its moments over the whole batch.
        pack: Whether Keras 3's optimizers pack small variables and keep each slot on one device.
        trace_once: Whether replicas may share one trace of a step. True is your promise that
            the step's Python does the same for every replica, and has no effect that counts.
    """

    extended: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__[: cls.__mro__.index(StrategyMixin)]:
            if issubclass(base, tf.distribute.Strategy) and not issubclass(base, StrategyMixin):
                raise TypeError(f"{cls.__name__} must list StrategyMixin before {base.__name__}.")

    def __init__(
        self,
        *args: Any,
        merge: Mode = "auto",
        like_one_device: bool = True,
        sync_batch_norm: bool = False,
        pack: bool | None = None,
        trace_once: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, tf.distribute.Strategy):
            raise TypeError("StrategyMixin must be combined with a tf.distribute.Strategy class.")
        settings = Settings.of(merge, like_one_device, sync_batch_norm, pack, trace_once)
        collectives.reserve_group_keys(self)
        super().__init__(*args, **kwargs)
        collectives.set_up(self.extended)
        hooks.install(self.extended, settings)
        function.merge_plain_functions(_mode_for)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        collectives.reserve_group_keys_for_copy(self, memo)
        copied = super().__deepcopy__(memo)  # type: ignore[misc]
        collectives.set_up(copied.extended)
        return copied

    @property
    def merge(self) -> Mode:
        """The merge mode of functions that use this strategy's variables."""
        return self.extended.shared_vars_settings.merge

    def sharing_report(self) -> SharingReport:
        """`VariableStore.report()` for the latest `run` in which replicas created variables."""
        return self.extended.shared_vars_sharing.report

    def tracing_report(self) -> TracingReport:
        """Whether the latest traced runs shared one trace among the replicas, and why not."""
        return shared_traces.report(self)


def _mode_for(handles: list[Any]) -> Mode | None:
    """The most cautious mode among the strategies that own the handles, if any of ours does."""
    owners = map(distribute.owner, handles)
    modes = {owner.merge for owner in owners if isinstance(owner, StrategyMixin)}
    return min(modes, key=MODES.index, default=None)
