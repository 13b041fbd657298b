"""A method that TensorFlow or Keras renames gives an error, and never a feature that is off."""

import copy
import re

import keras
import pytest
import tensorflow as tf

from shared_vars._tf.classes import added, mix_in, wrap_method

pytestmark = pytest.mark.quick


def test_an_override_of_a_missing_method_names_it_and_the_version():
    class Renamed:
        def _call_every_replica(self):
            pass

    extended = tf.distribute.OneDeviceStrategy("CPU:0").extended
    message = f"OneDeviceExtended._call_every_replica, which TensorFlow {tf.__version__} does not"
    with pytest.raises(RuntimeError, match=re.escape(message)):
        mix_in(extended, Renamed)
    assert not isinstance(extended, Renamed)


def test_a_mixin_may_add_a_method_that_it_marks():
    class Extra:
        @added
        def doubled(self):
            return 2 * self.size

    module = tf.Module()
    module.size = 3
    mix_in(module, Extra)
    assert module.doubled() == 6
    assert not hasattr(tf.Module(), "doubled")


def test_wrapping_a_missing_method_names_the_keras_version():
    with pytest.raises(RuntimeError, match=f"SGD.step, which Keras {keras.__version__} does not"):
        wrap_method(keras.optimizers.SGD(), "step", print)


def test_a_method_is_wrapped_once_and_a_copy_has_its_own():
    class Box:
        def get(self):
            return self.value

    def plus_one(box, get):
        return get() + 1

    box = Box()
    box.value = 1
    wrap_method(box, "get", plus_one)
    wrap_method(box, "get", plus_one)
    other = copy.deepcopy(box)
    other.value = 10
    assert (box.get(), other.get(), type(box)) == (2, 11, Box)
