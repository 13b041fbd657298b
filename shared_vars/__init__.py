"""Shared variables, a mirrored strategy and a merged read path for TensorFlow."""
