# ruff: noqa: SLF001
"""The class that turns one of TensorFlow's strategies into one of ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shared_vars import collectives, keras_steps, partition
from shared_vars._tf import autograph, distribute, keras_owners, keras_trainer
from shared_vars.functions import function
from shared_vars.reports import tracing_report
from shared_vars.rewrite.options import MODES, Mode, checked_mode
from shared_vars.settings import Settings
from shared_vars.sharing.report import SharingReport
from shared_vars.strategies import extended_overrides
from shared_vars.variables import one_device
from shared_vars.workers.bulletin import bulletin_of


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
        sync_batch_norm: Whether BatchNormalization takes its moments over the whole batch. If None,
            it does in a partitioned step, and does not in a loop around `run`.
        pack: Whether Keras 3's optimizers pack small variables and keep each slot on one device.
        step_written_for: "one_device" or "replicas", to say how Keras's steps are written. If None,
            they are taken to be for one device, and one that could be for either is refused.
        shard: Whether each device keeps only a part of each large weight, and of its slots.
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
        sync_batch_norm: bool | None = None,
        pack: bool | None = None,
        step_written_for: str | None = None,
        shard: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(self, tf.distribute.Strategy):
            raise TypeError("StrategyMixin must be combined with a tf.distribute.Strategy class.")
        pack = like_one_device if pack is None else pack
        settings = Settings(
            checked_mode(merge), like_one_device, sync_batch_norm, pack, step_written_for, shard
        )
        collectives.reserve_group_keys(self)
        super().__init__(*args, **kwargs)
        collectives.set_up(self.extended)
        extended_overrides.install(self.extended, settings)
        function.merge_plain_functions(_mode_for)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        collectives.reserve_group_keys_for_copy(self, memo)
        copied = super().__deepcopy__(memo)  # type: ignore[misc]
        collectives.set_up(copied.extended)
        return copied

    @property
    def merge(self) -> Mode:
        """The merge mode of functions that use this strategy's variables."""
        return self.extended._settings.merge

    def sharing_report(self) -> SharingReport:
        """`VariableStore.report()` for the latest `run` in which replicas created variables."""
        return self.extended._sharing.report

    def tracing_report(self) -> tracing_report.TracingReport:
        """How the latest steps were traced, and what their replicas exchange."""
        return tracing_report.report_of(self)

    def scope(self) -> Any:
        """As TensorFlow's. It is where the strategy learns of Keras's models."""
        keras_owners.on_new_layer(self, extended_overrides.adopt_new_layer)
        model = keras_trainer.legacy_model_opening_scope()
        if model is not None:
            keras_steps.adopt_legacy(model)
        return super().scope()  # type: ignore[misc]

    @autograph.unconverted
    def partition(
        self,
        fn: Callable[..., Any],
        *,
        input_signature: Sequence[Any] | None = None,
        reduce_retracing: bool | None = None,
        jit_compile: bool = False,
    ) -> Callable[..., Any]:
        """Makes a function that is written for one device run on all replicas.

        The result takes the whole batch, or an element of a distributed dataset. It changes
        variables as `tf.function(fn)` would on one device, and returns the same ordinary tensors.

        >>> import shared_vars
        >>> strategy = shared_vars.MirroredStrategy(["CPU:0", "CPU:1"])
        >>> float(strategy.partition(tf.reduce_mean)(tf.constant([1.0, 2.0, 6.0])))
        3.0

        Args:
            fn: The function. Its first argument that has an axis gives the batch's rows. If it is
                a tf.function, its own options are the defaults of the next two arguments.
            input_signature: As for `tf.function`. It describes the whole batch.
            reduce_retracing: As for `tf.function`. If None, each shape gets its own trace, except
                that one serves distributed batches whose rows vary in length.
            jit_compile: Whether XLA compiles the replicas' ops.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}.")
        if isinstance(fn, tf.__internal__.function.Function):
            input_signature = fn.input_signature if input_signature is None else input_signature
            if reduce_retracing is None and fn._reduce_retracing:
                reduce_retracing = True
        return partition.Partitioned(
            self,
            fn,
            bulletin_of(self).message_for,
            compiled=jit_compile,
            signature=input_signature,
            relaxes=reduce_retracing,
        )

    @property
    def num_replicas_in_sync(self) -> int:
        """As TensorFlow's, except that a partitioned step is told that there is one replica."""
        model = keras_trainer.asking_about_xla()
        if model is not None:
            keras_steps.adopt(model)  # From now on XLA is given one replica's ops at a time.
            return 1
        is_one = one_device.current() is not None and not distribute.is_asking_for_itself()
        return 1 if is_one else distribute.replica_count(self)

    @autograph.unconverted
    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        """As TensorFlow's. What a partitioned step computes covers all replicas already."""
        if isinstance(value, keras_steps.Reduced):
            return value.values[0]
        if one_device.current() is not None and distribute.is_default(tf.distribute.get_strategy()):
            return tf.distribute.get_strategy().reduce(reduce_op, value, axis)
        return super().reduce(reduce_op, value, axis)  # type: ignore[misc]

    @autograph.unconverted
    def gather(self, value: Any, axis: Any) -> Any:
        """As TensorFlow's, which for a nest of values would give only the first replica's."""
        gather = super().gather  # type: ignore[misc]
        return tf.nest.map_structure(lambda leaf: gather(leaf, axis), value)


def _mode_for(handles: list[Any]) -> Mode | None:
    """The most cautious mode among the strategies that own the handles, if any of ours does."""
    owners = map(distribute.owner, handles)
    modes = {owner.merge for owner in owners if isinstance(owner, StrategyMixin)}
    return min(modes, key=MODES.index, default=None)
