"""What the variables of our strategies do beyond those of TensorFlow's."""
