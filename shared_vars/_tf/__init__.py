"""Every use of a private TensorFlow or Keras API. The rest of the package uses none."""
