"""The strategies. `extended_overrides.py` shows all that they override in TensorFlow's."""
