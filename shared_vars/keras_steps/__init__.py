"""Runs the steps of Keras's `fit`, `evaluate` and `predict` as one device would."""

from shared_vars.keras_steps.hooks import adopt, adopt_builder, start_reading
from shared_vars.keras_steps.routes import run, traced_train_step

__all__ = ["adopt", "adopt_builder", "run", "start_reading", "traced_train_step"]
