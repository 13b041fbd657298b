"""Private parts of Keras 3's `fit`, `evaluate` and `predict`. Keras is imported only by callers."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_TRAINER = "keras.src.backend.tensorflow.trainer"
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
        if frame.f_globals.get("__name__") == _TRAINER:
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


def build_from(model: Any, make_batch: Callable[[], Any]) -> None:
    """Builds all of a compiled model. `make_batch` is called in a graph that never runs."""
    import keras
    from keras.src import backend

    def trace() -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(make_batch())
        predictions = model(x, training=False)
        if model._compile_metrics is not None and not model._compile_metrics.built:
            model.compute_metrics(x, y, predictions, sample_weight=weights)
        if model._compile_loss is not None and not model._compile_loss.built:
            model._compute_loss(x, y, predictions, sample_weight=weights, training=False)

    if needs_batch(model):
        backend.compute_output_spec(trace)
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model._post_build()
