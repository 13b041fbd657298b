"""Private parts of Keras 3's `fit`, `evaluate` and `predict`. Keras is imported only by callers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from shared_vars._tf import func_graphs, keras_owners
from shared_vars._tf.keras_fit import LEGACY_TRAINER, TRAINER, replaced

# Keras's epoch iterator puts two frames between the trainer and a dataset, and we add a few.
_FRAMES_SEARCHED = 8


class Caller(NamedTuple):
    """A method of a model that is starting to iterate over a dataset."""

    model: Any
    method: str
    data_adapter: Any

    @property
    def peeks(self) -> bool:
        """Whether Keras wants only the first batch, to build the model from its shapes."""
        return self.method == "_maybe_symbolic_build"


def caller() -> Caller | None:
    """Who is calling `iter` on a dataset, if that is Keras's trainer.

    Keras hands a strategy its data, but never says for which model or purpose.
    """
    frame: FrameType | None = sys._getframe(1)
    epochs = None
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == TRAINER:
            owner = frame.f_locals.get("self")
            if hasattr(owner, "data_adapter") and frame.f_code.co_name == "__next__":
                epochs = owner
            elif epochs is not None:
                return Caller(owner, frame.f_code.co_name, epochs.data_adapter)
        frame = frame.f_back
    return None


def batches_read_ahead(data_adapter: Any) -> Any:
    """For a Python generator, a dataset of the batches that Keras has set aside. Else None."""
    if not hasattr(data_adapter, "_first_batches"):
        return None
    adapter = copy.copy(data_adapter)
    adapter.generator = lambda: iter(data_adapter._first_batches)
    return adapter.get_tf_dataset()


def needs_batch(model: Any) -> bool:
    """Whether a layer, the loss or the metrics have yet to be built."""
    parts = [*model._flatten_layers(), model._compile_metrics, model._compile_loss]
    return not all(part.built for part in parts if part is not None)


def trace_only(fn: Callable[..., Any], *args: Any) -> None:
    """Calls `fn` in a graph that never runs. The Keras variables that it makes are real."""
    from keras.src import backend

    backend.compute_output_spec(fn, *args)


def build_from(model: Any, make_batch: Callable[[], Any]) -> None:
    """Builds all of a compiled model. `make_batch` is called in a graph that never runs."""
    import keras

    def trace() -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(make_batch())
        predictions = model(x, training=False)
        if model._compile_metrics is not None and not model._compile_metrics.built:
            model.compute_metrics(x, y, predictions, sample_weight=weights)
        if model._compile_loss is not None and not model._compile_loss.built:
            model._compute_loss(x, y, predictions, sample_weight=weights, training=False)

    if needs_batch(model):
        trace_only(trace)
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model._post_build()


def step_of(fn: Any) -> tuple[Any, str] | None:
    """If `fn` is a step of a Keras 3 or a tf_keras model, the model and the step's name."""
    found = keras_owners.step_of(fn)
    if found is not None or LEGACY_TRAINER not in sys.modules:
        return found
    inner = func_graphs.uncompiled(fn)
    if not (inspect.isfunction(inner) and inner.__module__ == LEGACY_TRAINER):
        return None
    # AutoGraph may have rewritten the function around this one, and so its qualified name.
    names = [x for x in inner.__code__.co_names if x in ("train_step", "test_step", "predict_step")]
    if inner.__name__ != "run_step" or "model" not in inner.__code__.co_freevars or not names:
        return None
    return inspect.getclosurevars(inner).nonlocals["model"], names[0]


def is_running_step() -> bool:
    """Whether it is Keras's own trainer that has called `strategy.run`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("shared_vars.", "tensorflow.")):
            return module in (TRAINER, LEGACY_TRAINER)
        frame = frame.f_back
    return False


def legacy_model_opening_scope() -> Any:
    """The tf_keras model, if the caller's caller is one of its methods, such as `fit`."""
    frame = sys._getframe(2)
    return frame.f_locals.get("self") if frame.f_globals.get("__name__") == LEGACY_TRAINER else None


def asking_about_xla() -> Any:
    """The model, if the caller's caller is Keras, counting the replicas before it allows XLA."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "_uses_multi_replica_tf_distribute":
        return None
    return frame.f_locals["model"]


def wants_xla(model: Any) -> bool:
    """Whether the model was compiled with `jit_compile=True`, and can be."""
    return bool(model._jit_compile)


def without_xla(model: Any) -> contextlib.AbstractContextManager[None]:
    """In this scope Keras makes its functions without XLA."""
    return replaced(model, {"_jit_compile": False})


def without_strategy(model: Any) -> contextlib.AbstractContextManager[None]:
    """In this scope the model seems to have been made under no strategy."""
    return replaced(model, {"_distribute_strategy": None})


def is_backed_up(model: Any) -> bool:
    """Whether the model's `fit` is running, with a `BackupAndRestore` on this or another worker."""
    keras = sys.modules["keras"]
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        is_fit = frame.f_code.co_name == "fit" and frame.f_globals.get("__name__") == TRAINER
        if is_fit and frame.f_locals["self"] is model:
            given = frame.f_locals["callbacks"]
            is_list = isinstance(given, keras.callbacks.CallbackList)
            return any(
                isinstance(x, keras.callbacks.BackupAndRestore) or getattr(x, "any_backs_up", False)
                for x in (given.callbacks if is_list else keras.tree.flatten(given))
            )
    return False


def is_making_global_seed() -> bool:
    """Whether Keras is making the generator from which ops that are given no seed draw."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code.co_name == "global_seed_generator" for frame, _ in frames)
