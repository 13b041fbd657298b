"""The methods that we wrap on a Keras 3 optimizer, and the path that each step takes."""
# ruff: noqa: SLF001

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shared_vars._tf import autograph, distribute, keras_optimizers
from shared_vars._tf.classes import wrap_method
from shared_vars._tf.collective_internals import in_xla
from shared_vars.optimizers import checkpoints, packing_report, reasons, reduction, step
from shared_vars.optimizers.packer import Packer
from shared_vars.optimizers.plan import PackingOptions
from shared_vars.settings import settings_of
from shared_vars.variables import one_device, scopes, sharded


def install(optimizer: Any, off: str | None) -> Packer:
    """Takes over an optimizer's `build` and steps. `off` says why it is not to be packed."""
    packer = keras_optimizers.extension(optimizer)
    if packer is None:
        packer = Packer(off)
        keras_optimizers.extend(optimizer, packer)
        vars(optimizer)["report"] = functools.partial(packing_report.report_of, optimizer)
        wrap_method(optimizer, "build", _build)
        wrap_method(optimizer, "apply", _apply)
        wrap_method(optimizer, "update_step", _update_step)
        if type(optimizer).apply_gradients is not keras.optimizers.Optimizer.apply_gradients:
            wrap_method(optimizer, "apply_gradients", _apply_gradients)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            wrap_method(optimizer, "_tf_apply", _apply_scaled)
    return packer


def pack(optimizer: Any, options: PackingOptions) -> None:
    """See `shared_vars.packed`."""
    packer = install(optimizer, None)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        pack(optimizer.inner_optimizer, options)
    else:
        packer.configure(optimizer, options)
        checkpoints.watch_restores(optimizer)


def _follow_running_strategy(optimizer: Any) -> None:
    """A strategy that is made again for the same devices takes the optimizer over."""
    running = scopes.in_charge(keras_optimizers.strategy_of(optimizer))
    if running is not keras_optimizers.strategy_of(optimizer):
        keras_optimizers.set_strategy(optimizer, running)
        for inner in keras_optimizers.inner_optimizers(optimizer):
            _follow_running_strategy(inner)


def _build(optimizer: Any, build: Any, /, *args: Any, **kwargs: Any) -> Any:
    packer = keras_optimizers.extension(optimizer)
    if optimizer.built:
        return build(*args, **kwargs)
    _follow_running_strategy(optimizer)
    one_device.note_variables_made()  # A step that has scaled its loss used the first scale.
    _restrict_inner_optimizers(optimizer)
    variables = next(iter((*args, *kwargs.values())), None)
    restoring = checkpoints.restoring_afterwards(optimizer)
    with (
        _creating_variables(optimizer),
        restoring,
        _mirroring_other_state(optimizer),
        _explaining_unset_weights(optimizer),
    ):
        if packer.reason(optimizer) is None and variables is not None:
            packer.build(optimizer, lambda: build(*args, **kwargs), variables)
        else:
            build(*args, **kwargs)
    checkpoints.check_deferred_restore(optimizer)
    return None


@contextlib.contextmanager
def _creating_variables(optimizer: Any) -> Iterator[None]:
    """Steps out of any trace and any replica, into the optimizer's strategy.

    A `build` may assign to its slots, as ScheduleFreeAdamW's does. In a replica that would reach
    one copy, and in a function's first trace none, since TensorFlow never runs that trace.
    """
    strategy = keras_optimizers.strategy_of(optimizer)
    with tf.init_scope(), contextlib.ExitStack() as stack:
        on_one = one_device.current() is not None or distribute.only_device() is not None
        if distribute.in_replica_of(strategy) or (on_one and not distribute.is_default(strategy)):
            stack.enter_context(one_device.across_replicas(strategy))
        elif not tf.distribute.has_strategy() and not distribute.is_default(strategy):
            stack.enter_context(strategy.scope())
        yield


def _mirroring_other_state(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Only a sharded variable's slots are sharded. The rule for any other runs on each copy."""
    counter = keras_optimizers.backing(keras_optimizers.state(optimizer)[0])
    if not getattr(settings_of(keras_optimizers.strategy_of(optimizer)), "shard", False):
        return contextlib.nullcontext()
    return tf.variable_creator_scope(lambda make, **x: make(**{"colocate_with": counter, **x}))


@contextlib.contextmanager
def _explaining_unset_weights(optimizer: Any) -> Iterator[None]:
    """Names the cause if `build` fails on weights that a function will set once it is traced."""
    try:
        yield
    except (ValueError, tf.errors.OpError) as error:
        for weight in keras_optimizers.trained(optimizer) if tf.executing_eagerly() else ():
            if not keras_optimizers.backing(weight).is_initialized():
                raise ValueError(
                    f"{type(optimizer).__name__} could not be built: '{weight.name}' was made in "
                    "the tf.function that is being traced, and has no value yet for slots to start "
                    "from. Build the model before its first step."
                ) from error
        raise


def _restrict_inner_optimizers(optimizer: Any) -> None:
    """An optimizer that we do not know may run the rules of those inside it on every device."""
    reason = keras_optimizers.extension(optimizer).no_owners
    if not _is_keras_wrapper(optimizer):
        reason = reason or f"it is inside a {type(optimizer).__name__}"
    for inner in keras_optimizers.inner_optimizers(optimizer):
        packer = keras_optimizers.extension(inner)
        if packer is not None and reason is not None:
            packer.forbid_owners(inner, reason)
            _restrict_inner_optimizers(inner)


def _is_keras_wrapper(optimizer: Any) -> bool:
    """Whether this is one of Keras's own wrappers, which leave the reduction to what they wrap."""
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        return not keras_optimizers.inner_optimizers(optimizer.inner_optimizer)
    return type(optimizer) in reasons.built_in(["MultiOptimizer"])


def _apply(
    optimizer: Any, apply: Any, grads: Any, trainable_variables: Any = None, **rest: Any
) -> Any:
    _follow_running_strategy(optimizer)
    given = None if trainable_variables is None else list(trainable_variables)
    if not tf.executing_eagerly():
        apply = autograph.converted(apply)
    if given is not None and len(grads) and not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(given)
        optimizer.built = True
    variables = keras_optimizers.trained(optimizer) if given is None else given
    # Keras raises the errors for a bad call. A SavedModel holds Keras's step, on plain slots.
    if not len(grads) or len(grads) != len(variables) or distribute.is_exporting():
        return apply(grads, given, **rest)

    scaled = type(optimizer) is keras.optimizers.LossScaleOptimizer
    rule = optimizer.inner_optimizer if scaled else optimizer
    packer = keras_optimizers.extension(rule)
    if packer is not None and packer.has_owners and _is_compiled_with_collectives(rule):
        # Owners give each replica another program. XLA compiles each alone, and may drop, merge
        # or reorder its collectives, so that the replicas would wait for each other for ever.
        packer.forbid_owners(rule, "XLA compiles its step in each replica")
    if packer is not None and packer.has_owners and distribute.only_device() is not None:
        # An owned step is for all devices, so it would be taken once for each of them.
        packer.forbid_owners(rule, "an optimizer around it takes its step on each device")
    if packer is not None and packer.has_owners:
        scaler = optimizer if scaled else None
        return _packed(
            rule, grads, variables, functools.partial(step.on_owners, rule, packer, scaler)
        )
    if _sums_first(optimizer) and (scaled or not _is_keras_wrapper(optimizer)):
        return _with_sums(
            optimizer, grads, variables, lambda sums: _apply(optimizer, apply, sums, given, **rest)
        )
    if not scaled and any(store.unit.is_bucket for store in packer.stores):
        return _packed(
            rule, grads, variables, functools.partial(step.on_every_device, rule, packer)
        )
    return apply(grads, given, **rest)


def _apply_gradients(optimizer: Any, apply_gradients: Any, grads_and_vars: Any, **rest: Any) -> Any:
    """A subclass's own `apply_gradients` sees the gradients of the whole batch, too."""
    _follow_running_strategy(optimizer)
    pairs = list(grads_and_vars)
    if not tf.executing_eagerly():
        apply_gradients = autograph.converted(apply_gradients)
    if not (pairs and _sums_first(optimizer)):
        return apply_gradients(pairs, **rest)
    grads, variables = zip(*pairs)
    return _with_sums(
        optimizer,
        grads,
        variables,
        lambda sums: apply_gradients(list(zip(sums, variables)), **rest),
    )


def _apply_scaled(scaler: Any, apply: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Once the gradients are summed, each device sees an overflow by itself."""
    alone = distribute.only_device() is not None
    (scaler._common_apply if alone else apply)(grads, trainable_variables)


def _update_step(optimizer: Any, update_step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only other code than ours calls this. It runs the rule on every device, with its slots."""
    packer = keras_optimizers.extension(optimizer)
    if packer.has_owners and not distribute.is_exporting():
        packer.forbid_owners(optimizer, "its update_step is called directly")
    if not tf.executing_eagerly():
        update_step = autograph.converted(update_step)
    return update_step(*args, **kwargs)


def _is_compiled_with_collectives(optimizer: Any) -> bool:
    strategy = keras_optimizers.strategy_of(optimizer)
    return (
        strategy.num_replicas_in_sync > 1
        and distribute.in_replica_of(strategy)
        and in_xla(tf.compat.v1.get_default_graph())
    )


def _sums_first(optimizer: Any) -> bool:
    """Whether this call has one replica's gradients, and is to follow one device's step."""
    strategy = keras_optimizers.strategy_of(optimizer)
    settings = settings_of(strategy)
    return settings is not None and settings.like_one_device and distribute.in_replica_of(strategy)


def _with_sums(
    optimizer: Any, grads: Sequence[Any], variables: Sequence[Any], then: Callable[[Any], Any]
) -> Any:
    """The ordinary path: every replica gets the sums, and takes one device's step on its copies."""
    strategy = keras_optimizers.strategy_of(optimizer)
    sums = reduction.sum_everywhere(grads, variables)
    if reasons.all_mirrored(keras_optimizers.trained(optimizer) if optimizer.built else variables):
        with distribute.as_device(strategy, distribute.replica_index()):
            return then(sums)
    sharded.require_replicas_own_graph("The optimizer steps")

    @autograph.unconverted
    def once(_: Any, sums: Any) -> Any:  # A variable without copies must be updated only once.
        with one_device.OneDevice(strategy).scope():
            return then(distribute.select(0, sums))

    return tf.distribute.get_replica_context().merge_call(once, (sums,))


def _packed(optimizer: Any, grads: Any, variables: Any, take: Callable[..., None]) -> None:
    grads, variables = keras_optimizers.checked_gradients(optimizer, grads, variables)
    keras_optimizers.extension(optimizer).traced |= not tf.executing_eagerly()
    with keras.name_scope(optimizer.name, caller=optimizer):
        take(grads, variables)
