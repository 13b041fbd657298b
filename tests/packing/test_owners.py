"""Under our strategies each slot exists once, with only the class name changed."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.emulated_gpu import bytes_copied
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.packing import training
from tests.packing.test_like_one_device import NESTINGS, OPTIMIZERS
from tests.packing.test_like_one_device import model as model_with_tables
from tests.packing.training import Run, assert_close, plain
from tests.support import DEVICE_COUNT, DEVICE_TYPE, EMULATED, devices, executed_nodes, mirrored


def wide():
    """Four kernels of 64 KiB, and a bucket."""
    seeded = keras.initializers.GlorotUniform(seed=1)
    layers = [
        keras.layers.Dense(width, "tanh", kernel_initializer=seeded, name=f"d{at}")
        for at, width in enumerate([128] * 5 + [2])
    ]
    return keras.Sequential([keras.Input((3,)), *layers], name="net")


@pytest.mark.quick
def test_the_report_before_and_after_the_optimizer_is_built():
    strategy = mirrored()
    with strategy.scope():
        model = wide()
        model.compile("adamw", "mse")
    before = shared_vars.packing_report(model)
    assert not model.optimizer.built
    with strategy.scope():
        model.optimizer.build(model.trainable_variables)
    report = shared_vars.packing_report(model)
    assert before.owners == report.owners
    assert [report.owners[f"net/d{at}/kernel"][-1] for at in range(5)] == list("00101")
    assert " ".join(str(report).split()).endswith(
        f"{DEVICE_TYPE}:0 267,272 10 136,200 272,400 {DEVICE_TYPE}:1 267,272 2 131,072 262,144"
    )
    assert json.loads(json.dumps(report.as_dict())) == report.as_dict()
    for index, variable in enumerate(model.trainable_variables):
        assert model.optimizer.variables[2 + 2 * index].value.device == report.owners[variable.path]
    assert type(model.optimizer) is keras.optimizers.AdamW


def test_the_report_needs_a_compiled_model():
    with pytest.raises(ValueError, match="Compile it first"):
        shared_vars.packing_report(wide())
    with pytest.raises(TypeError, match=r"packing_report\(\) supports"):
        shared_vars.packing_report("adam")


@pytest.mark.parametrize(
    ("switches", "reason"),
    [({"pack": False}, "pack=False"), ({"like_one_device": False}, "nor given to packed")],
)
def test_one_argument_turns_it_off(switches, reason):
    run = Run(keras.optimizers.Adam, plain, on=mirrored(**switches))
    assert reason in str(shared_vars.packing_report(run.optimizer))
    assert all(len(variable.value.values) == 2 for variable in run.optimizer.variables)


@pytest.mark.gpu_subset
def test_each_large_variable_is_updated_once_by_one_kernel():
    ours, alone = (Run(keras.optimizers.AdamW, plain, on, wide) for on in (mirrored(), None))
    nodes = executed_nodes(ours.step)
    updates = [node.device[-5:] for node in nodes if node.op == "ResourceApplyAdam"]
    assert sorted(updates) == sorted(devices() * 2)
    assert_close(ours.train(4).state(), alone.train(5).state(), 1e-4)


@pytest.mark.gpu_subset
@pytest.mark.skipif(not EMULATED, reason="the emulation counts the bytes")
@pytest.mark.parametrize(("nest", "factor"), [(None, 1.05), (NESTINGS["cond"], 2.1)])
def test_the_bytes_that_cross_devices_against_an_all_reduce(nest, factor):
    def moved(pack):
        run = Run(keras.optimizers.AdamW, plain, mirrored(DEVICE_COUNT, pack=pack), wide)
        run.step = run.make_step(nest=nest)
        run.train(1)
        before = sum(bytes_copied())
        run.train(1)
        return sum(bytes_copied()) - before

    ring = 2 * (DEVICE_COUNT - 1) * 267_272
    assert ring <= moved(pack=False) <= 1.05 * ring
    assert ring <= moved(pack=True) <= factor * ring


@pytest.mark.gpu_subset
@pytest.mark.skipif(DEVICE_TYPE != "GPU", reason="only GPUs count their memory")
def test_packing_lowers_the_peak_memory_of_the_gpus():
    names = devices(DEVICE_COUNT)

    def peak(pack):
        before = sum(tf.config.experimental.get_memory_info(name)["current"] for name in names)
        for name in names:
            tf.config.experimental.reset_memory_stats(name)
        run = Run(keras.optimizers.Adam, plain, mirrored(len(names), pack=pack), wide).train(2)
        return sum(tf.config.experimental.get_memory_info(n)["peak"] for n in names) - before, run

    (packed, _), (ordinary, _) = peak(True), peak(False)
    assert 0 < packed < ordinary


def test_check_replicas_finds_a_bad_owned_slot():
    run = Run(keras.optimizers.Adam, plain, mirrored(), wide)
    slot = run.optimizer.variables[-1]
    slot.assign([np.nan, 0])
    report = shared_vars.check_replicas(run.optimizer)
    (finding,) = report.findings
    assert json.loads(json.dumps(report.as_dict()))["findings"][0]["name"] == slot.path
    assert (finding.name, finding.not_finite) == (slot.path, {f"{DEVICE_TYPE}:0": 1})


class Wrapper(keras.optimizers.Optimizer):
    """Runs the rule of the optimizer inside it by itself, on every device."""

    def __init__(self, inner):
        super().__init__(learning_rate=0.1)
        self.inner = inner

    def build(self, variables):
        super().build(variables)
        self.inner.build(variables)

    def update_step(self, gradient, variable, learning_rate):
        self.inner.update_step(gradient, variable, learning_rate)


def both():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")
    first, second = OPTIMIZERS["clipnorm"](), OPTIMIZERS["AdamW"]()
    return keras.optimizers.MultiOptimizer(lambda v: first if v.name == "bias" else second)


@pytest.mark.parametrize(
    ("make", "owned"),
    [(lambda: Wrapper(keras.optimizers.SGD(0.1, 0.5)), 0), (both, 4)],
    ids=["unknown", "MultiOptimizer"],
)
def test_optimizers_inside_others(make, owned):
    ours, alone = (Run(make, plain, on).train(3) for on in (mirrored(), None))
    assert_close(ours.state(), alone.state())
    assert shared_vars.check_replicas(ours.model)
    assert len(shared_vars.packing_report(ours.optimizer).owners) == owned


def test_a_step_outside_any_replica():
    def stepped(on):
        run = Run(OPTIMIZERS["AdamW"], plain, on)
        run.optimizer.apply([tf.ones_like(v) for v in run.model.trainable_variables])
        assert shared_vars.check_replicas(run.model)
        return run.state()

    assert_close(stepped(mirrored()), stepped(None))


def test_other_options_for_an_optimizer_that_the_strategy_has_packed():
    ours, alone = (Run(OPTIMIZERS["AdamW"], plain, on) for on in (mirrored(), None))
    shared_vars.packed(ours.optimizer, bucket_bytes=64)
    assert_close(ours.train(2).state(), alone.train(2).state())
    assert [bucket.nbytes for bucket in ours.optimizer.report().buckets] == [56]


def test_calling_the_rule_directly():
    def rule_on_each_device(run):
        variable = run.model.trainable_variables[1].value
        update = lambda copy: run.optimizer.update_step(tf.ones_like(copy), copy, 0.1)  # noqa: E731
        run.strategy.extended.update(variable, update)
        return run

    ours, alone = (Run(keras.optimizers.Adam, plain, on) for on in (mirrored(), None))
    assert_close(rule_on_each_device(ours).state(), rule_on_each_device(alone).state())
    assert shared_vars.check_replicas([ours.model, ours.optimizer])
    with pytest.raises(RuntimeError, match="pack=False"):
        rule_on_each_device(Run(keras.optimizers.Adam, plain, mirrored()).train(1))


def train_and_let_the_chief_save(rank, folder):
    strategy = shared_vars.MultiWorkerMirroredStrategy(timeout=100)
    run = Run(OPTIMIZERS["everything"], plain, strategy, model_with_tables).train(2)
    run.step = run.make_step(nest=NESTINGS["cond"])
    state = run.train(2).state()
    if rank == 0:
        tf.train.Checkpoint(model=run.model, optimizer=run.optimizer).write(f"{folder}/saved")
    agree = bool(shared_vars.check_replicas([run.model, run.optimizer.inner_optimizer]))
    slot = run.optimizer.variables[-1]
    slot.assign(slot + rank)
    return state, agree, [f.name == slot.path for f in shared_vars.check_replicas(slot).findings]


@pytest.mark.gpu_subset
def test_two_workers_with_two_owners_each(run_cluster, tmp_path):  # noqa: F811
    results = run_cluster(train_and_let_the_chief_save, replicas=2, folder=str(tmp_path))
    alone = Run(OPTIMIZERS["everything"], plain, None, model_with_tables)
    expected = alone.train(4).state()
    for state, agree, drifted in results:
        assert_close(state, expected, 1e-4)
        assert (agree, drifted) == (True, [True])
    alone.train(1)
    tf.train.Checkpoint(model=alone.model, optimizer=alone.optimizer).read(f"{tmp_path}/saved")
    training.assert_same(alone.state(), results[0][0])
