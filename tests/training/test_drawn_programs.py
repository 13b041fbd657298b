"""Seeded draws of a model, a loss, an optimizer, the data and the replicas, against one device.

Set SHARED_VARS_DRAWS to try more than the first few.
"""

import os
import random

import keras
import numpy as np
import pytest
from keras import layers, losses, optimizers

from tests.support import DEVICE_COUNT, mirrored
from tests.training.twins import assert_fit_alike, no_warnings, rows

pytestmark = no_warnings

BLOCKS = [
    lambda: layers.Dense(3, "tanh"),
    lambda: layers.Dense(3, "tanh", kernel_regularizer="l2"),
    lambda: layers.Dense(3, "tanh", activity_regularizer="l1"),
    lambda: layers.Dense(3, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.8)),
    lambda: layers.BatchNormalization(epsilon=0.1),
    lambda: layers.LayerNormalization(epsilon=0.1),
]
LOSSES = [losses.MeanSquaredError, losses.Huber, losses.BinaryCrossentropy, losses.Dice]
REDUCTIONS = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
# A large epsilon keeps the adaptive rules from blowing up the rounding of a gradient near zero.
RULES = [
    (optimizers.SGD, {"momentum": 0.9}),
    (optimizers.Adam, {"epsilon": 1e-2}),
    (optimizers.RMSprop, {"epsilon": 1e-2}),
]
CLIPPING = [{}, {"clipnorm": 0.05}, {"global_clipnorm": 0.05}, {"clipvalue": 0.02}]
OPTIONS = {"weight_decay": 0.1, "use_ema": True, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARED_VARS_DRAWS", 2))))
def test_a_drawn_program_trains_like_one_device(seed):
    draw = random.Random(seed)
    blocks, masked = draw.sample(BLOCKS, 2), draw.random() < 0.4
    loss, reduction = draw.choice(LOSSES), draw.choice(REDUCTIONS)
    rule, options = draw.choice(RULES)
    extras = draw.sample(sorted(OPTIONS), draw.randint(0, 2))
    options = {**options, **draw.choice(CLIPPING), **{name: OPTIONS[name] for name in extras}}
    scaled, weighted = draw.random() < 0.2, draw.random() < 0.5
    count, batch_size = draw.randint(1, 24), draw.randint(2, 10)
    replicas = draw.randint(2, min(4, DEVICE_COUNT))
    strategy = mirrored(replicas, pack=draw.random() < 0.7)

    def make():
        start = [keras.Input((3, 4))]
        if masked:
            start = [keras.Input((3,), dtype="int32"), layers.Embedding(4, 3, mask_zero=True)]
        model = keras.Sequential([*start, *(x() for x in blocks), layers.Dense(1, "sigmoid")])
        optimizer = rule(0.05, **options)
        optimizer = optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        model.compile(optimizer, loss(reduction=reduction), weighted_metrics=["mae"])
        return model

    x = np.random.default_rng(seed).integers(0, 4, (count, 3)) if masked else rows(count, 3, 4)
    y = (rows(count, 3, 1, seed=1) > 0).astype("float32")
    weights = abs(rows(count, 3, seed=2)) if weighted else None
    alone, many = assert_fit_alike(
        make, x, y, sample_weight=weights, batch_size=batch_size, strategy=strategy
    )
    assert len(many.optimizer.variables) == len(alone.optimizer.variables)
    for ours, theirs in zip(many.optimizer.variables, alone.optimizer.variables):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-3, 1e-5, err_msg=ours.path)
