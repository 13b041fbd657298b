"""What a Keras 3 model's `compile` was asked for."""

from __future__ import annotations

from typing import Any


def was_denied_xla(model: Any) -> bool:
    """Whether `compile` got `jit_compile=True`, and only the strategy made Keras turn it off."""
    from keras.src.trainers import trainer  # Importing this package must not import Keras.

    arguments = getattr(getattr(model, "_compile_config", None), "config", {})
    asked = arguments.get("jit_compile") is True
    return asked and not model.jit_compile and trainer.model_supports_jit(model)
