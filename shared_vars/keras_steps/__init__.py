"""Runs the steps of Keras's `fit`, `evaluate` and `predict` as one device would."""

from shared_vars.keras_steps.adoption import adopt, adopt_builder, adopt_legacy, start_reading
from shared_vars.keras_steps.results import Reduced
from shared_vars.keras_steps.steps import run, traced_train_step

__all__ = [
    "Reduced",
    "adopt",
    "adopt_builder",
    "adopt_legacy",
    "run",
    "start_reading",
    "traced_train_step",
]
