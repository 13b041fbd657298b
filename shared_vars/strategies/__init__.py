"""The strategies. `hooks.py` shows all that they override in TensorFlow's."""
