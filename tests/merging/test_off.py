"""With merge="off", a call is TensorFlow's own, so that a user can rule us out."""

import copy
import pathlib
import pickle
import sys

import pytest
import tensorflow as tf

import shared_vars
from tests.support import executed, mirrored, reasons

pytestmark = pytest.mark.quick
PACKAGE = str(pathlib.Path(shared_vars.__file__).parent)


class Line(tf.Module):
    def __init__(self):
        self.w, self.b = tf.Variable(2.0), tf.Variable(1.0)
        self.traced = tf.function(self.plain, [tf.TensorSpec([])])

    def plain(self, x):
        return self.w * x + self.b

    @shared_vars.function(merge="off")
    def method(self, x):
        return self.plain(x)


def our_code_in(call):
    """The names of our Python functions that run in a call, once it is traced."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.add(frame.f_code.co_name)

    call()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def assert_off(fn, *leading):
    arguments = *leading, tf.constant(3.0)
    assert float(fn(*arguments)) == 7.0
    assert not our_code_in(lambda: fn(*arguments))
    assert not executed(lambda: fn(*arguments))["_VarHandlesOp"]
    report = shared_vars.explain(fn, *arguments)
    assert (reasons(report), report.notes) == ({"merge is 'off'"}, ())


@pytest.fixture
def line():
    """Its variables are those of a strategy that merges."""
    with mirrored().scope():
        return Line()


def test_a_merged_call_is_seen_to_run_our_code(line):
    assert "_call_flat" in our_code_in(lambda: line.traced(3.0))


def test_every_kind_of_function_wins_over_the_strategy(line):
    merged = shared_vars.function(line.plain)
    for fn in (line.plain, line.traced, merged, merged.get_concrete_function(tf.TensorSpec([]))):
        assert_off(shared_vars.function(fn, merge="off"))
    assert_off(shared_vars.function(merged, merge="off", reduce_retracing=True))
    assert_off(line.method)
    assert type(line.method) is type(line.traced)


def test_copies_stay_off_unless_they_are_given_a_mode(line):
    off = shared_vars.function(Line.plain, merge="off")
    for fn in (pickle.loads(pickle.dumps(off)), copy.copy(off), off._clone(Line.plain)):
        assert_off(fn, line)
    assert shared_vars.explain(shared_vars.function(off), line, 3.0).changed


def test_a_strategy():
    with mirrored(merge="off").scope():
        line = Line()
    assert_off(line.traced)
    assert shared_vars.explain(shared_vars.function(line.plain), 3.0).changed


def test_load(tmp_path):
    line = Line()
    tf.saved_model.save(line, str(tmp_path), line.traced)
    loaded = shared_vars.load(tmp_path, merge="off")
    assert_off(loaded.traced)
    assert not our_code_in(lambda: loaded.signatures["serving_default"](tf.constant(3.0)))
    with mirrored().scope():
        loaded = shared_vars.load(tmp_path, merge="off")
    assert not our_code_in(lambda: loaded.traced(3.0))
    assert not executed(lambda: loaded.traced(3.0))["_VarHandlesOp"]
