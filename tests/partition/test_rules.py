"""Checks every rule against the op as one device runs it."""

import collections
import functools
import math

import numpy as np
import pytest
import tensorflow as tf

from shared_vars.partition.rules import RULES
from tests import support
from tests.partition import comparing
from tests.partition.rule_cases import CASES, Input

_GPU_ONLY = ["CudnnRNN", "CudnnRNNBackprop", "CudnnRNNBackpropV3", "CudnnRNNV3"]
_GPU_ONLY += ["CTCLossV2", "MaxPoolGradGradWithArgmax"]
_WIDTH = 96  # The numbers in a row of the batch, from which all inputs are cut.
_TABLE = comparing.numbers(8, _WIDTH, seed=1)

# `form` is how the inputs that have `letter` come about. With "sums" it lists inputs instead.
Variant = collections.namedtuple("Variant", "number form letter")


def _tensors(case):
    return [x for x in tf.nest.flatten(case.inputs) if isinstance(x, Input)]


def _letters(case):
    found = "".join(x.axes for x in _tensors(case)) + case.letters
    return sorted(filter(str.isalpha, set(found)))


def _shares_a_rule_with_last(number):
    rules = [RULES[CASES[at].kinds[0]] for at in (number - 1, number)]
    return CASES[number].is_like_last and rules[0] is rules[1]


def _variants(forms, every_op=True):
    """Without `every_op`, one op stands for all that have the same rule and the same inputs."""
    for number, case in enumerate(CASES):
        if not every_op and _shares_a_rule_with_last(number):
            continue
        for form in (x for x in forms if x != "sums"):
            yield from (Variant(number, form, letter) for letter in _letters(case))
        floats = tuple(at for at, x in enumerate(_tensors(case)) if x.convert is None)
        if "sums" in forms and floats:
            yield from (Variant(number, "sums", x) for x in sorted({floats, *zip(floats)}))


class _Inputs:
    """Makes the cases' inputs from a batch. A split axis has `each` entries for each row."""

    def __init__(self, batch, each, state):
        self._batch, self._each, self._state = -batch, each, state
        self._rows = tf.shape(batch)[0]
        self._length = self._rows * each
        self._tensor = functools.cache(self._make)

    def run(self, variant):
        case = CASES[variant.number]
        lengths = {x: 2 + at % 2 for at, x in enumerate(_letters(case))}
        named = {**lengths, variant.letter: self._length, **self._state}
        positions = iter(range(len(_tensors(case))))

        def made(x):
            if not isinstance(x, Input):
                return x(named) if callable(x) else x
            at = next(positions)
            shape = tuple(None if c == variant.letter else lengths.get(c) or int(c) for c in x.axes)
            is_chosen = at in variant.letter if variant.form == "sums" else None in shape
            tensor = self._tensor(shape, at, variant.form if is_chosen else "constant")
            return x.convert(tensor) if x.convert else tensor

        return tf.nest.flatten(case.fn(*tf.nest.map_structure(made, case.inputs)))

    def _make(self, shape, at, form):
        if shape.count(None) == 2:
            first = shape.index(None)
            last = shape.index(None, first + 1)
            down, across = ((*shape[:x], 1, *shape[x + 1 :]) for x in (last, first))
            return self._tensor(down, at, form) * self._tensor(across, at + 1, form)
        rest = [x for x in shape if x is not None]
        columns = slice(at * 5, at * 5 + math.prod(rest) * (self._each if None in shape else 1))
        if form == "constant":
            return tf.constant(comparing.numbers(1, *shape, seed=at)[0])
        if form == "sums":  # With an odd number of rows, no sum is zero.
            return tf.reshape(tf.reduce_sum(self._batch[:, columns], 0), shape)
        rows = self._batch if form == "split" else tf.gather(_TABLE, tf.range(self._rows))
        order = list(range(1, len(shape)))
        order.insert(shape.index(None), 0)
        return tf.transpose(tf.reshape(rows[:, columns], [self._length, *rest]), order)

    def beside_rows(self, tensor, known):
        """Uses a tensor with the batch, so that each replica asks for its own part of it."""
        if 7 not in known:
            return tensor
        shape = tuple(None if at == known.index(7) else 1 for at in range(len(known)))
        keeps = self._tensor(shape, 0, "split") > -9
        return tf.where(keeps, tensor, tf.zeros([], tensor.dtype))


def _state():
    keys = tf.lookup.KeyValueTensorInitializer([1, 2, 3], [10, 20, 30])
    return {"variable": tf.Variable([0.0, 0.0]), "table": tf.lookup.StaticHashTable(keys, -1)}


@functools.cache
def _shapes_for_seven_rows():
    """No other length is 7, so these show which axis of each output has the rows."""
    inputs = _Inputs(tf.constant(_TABLE[:7]), 1, _state())
    return {x: [y.shape.as_list() for y in inputs.run(x)] for x in _variants(["whole"], False)}


def _step(variants, each, state):
    @tf.autograph.experimental.do_not_convert
    def step(batch):
        inputs, results = _Inputs(batch, each, state), {}
        for variant in variants:
            outputs = inputs.run(variant)
            if variant.form == "whole":
                outputs = list(map(inputs.beside_rows, outputs, _shapes_for_seven_rows()[variant]))
            results[f"{CASES[variant.number].kinds[0]} {variant}"] = outputs
        return results

    return step


def test_every_rule_has_a_case():
    assert {kind for case in CASES for kind in case.kinds} | {*_GPU_ONLY} == set(RULES)


@pytest.mark.parametrize(
    ("forms", "every_op", "each", "counts"),
    [
        (["split"], False, 2, [(2, 2)]),
        (["split", "sums"], True, 1, [(3, 0, 2)]),
        (["split", "whole"], False, 1, [(2, 2), (1, 4), (3, 0), (0, 1)]),
    ],
    ids=["even", "uneven", "open"],
)
def test_rules_agree_with_one_device_and_spare_the_gather(forms, every_op, each, counts):
    tf.random.set_seed(None)  # A seeded draw runs once, on the whole batch.
    _shapes_for_seven_rows()
    strategy, open_rows = support.mirrored(len(counts[0])), len(counts) > 1
    with strategy.scope():
        state = _state()
    variants = list(_variants(forms, every_op))
    spared = [x for x in variants if x.form == "sums" or x.letter.islower()]
    for group in (spared, [x for x in variants if x not in spared]):
        reference, graphs = _step(group, each, _state()), []
        step = _step(group, each, state)
        step = comparing.partitioned(strategy, step, open_rows, inspect=graphs.append)
        for rows in counts:
            batch = tf.constant(comparing.numbers(sum(rows), _WIDTH))
            got = step(comparing.shares(strategy, batch, rows))
            comparing.assert_agree(got, reference(batch))
        if group is spared:
            claimed = {kind for x in group for kind in CASES[x.number].kinds}
            assert claimed <= comparing.op_types(graphs[0])
            assert not every_op or claimed == set(RULES) - {*_GPU_ONLY}
            assert comparing.gathers(strategy) == []


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_kernels_are_given_shares(dropout):
    """These kernels need a real GPU, so this only reads the graph. No number is compared."""

    def step(batch):
        weights, results = tf.ones([99]), []
        with tf.GradientTape() as tape:
            tape.watch(weights)
            x, state = tf.transpose(batch, [1, 0, 2]), tf.zeros([1, 8, 5])
            rest = {"params": weights, "dropout": dropout}
            results += tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, **rest)[:3]
            results += tf.raw_ops.CudnnRNNV3(
                input=-batch,
                input_h=tf.zeros([8, 1, 5]),
                input_c=0.0,
                sequence_lengths=tf.fill([8], 3),
                rnn_mode="gru",
                time_major=False,
                **rest,
            )[:2]
            loss = sum(map(tf.reduce_sum, results))
        return tape.gradient(loss, weights)

    strategy = support.mirrored(4)
    batch = comparing.shares(strategy, np.ones((8, 3, 2), np.float32), [2] * 4)
    graph = comparing.partitioned(strategy, step).concrete_function(batch).graph.as_graph_def()
    kernels = [x.op for f in graph.library.function for x in f.node_def if "Cudnn" in x.op]
    assert set(kernels) == {x for x in _GPU_ONLY if "Cudnn" in x}
    assert bool(comparing.gathers(strategy)) == bool(dropout)
