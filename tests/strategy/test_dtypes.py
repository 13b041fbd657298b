"""Every numeric dtype passes through sums and gathers, on one worker and on two."""

import numpy as np
import pytest
import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import EMULATED, mirrored

pytestmark = pytest.mark.gpu_subset

DTYPES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float64 complex64"


def parts(replica):
    """One replica's values. The widest integers need all their bits."""
    values = {name: np.array([[1, 2], [3, 4]]) + replica for name in DTYPES.split()}
    values = {name: x.astype(tf.as_dtype(name).as_numpy_dtype) for name, x in values.items()}
    values["uint64"] += np.uint64(2**62)
    values["uint32"] += np.uint32(2**30)
    values["complex64"] += 2j
    return values


def flags(replica):
    return np.array([[True, replica == 0]] * (replica + 1))


def collect(strategy):
    """Sums and gathers, in each of the ways that reach a collective."""
    values = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.nest.map_structure(tf.constant, parts(replica.replica_id_in_sync_group))
    )
    uneven = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(flags(replica.replica_id_in_sync_group))
    )

    def all_reduce(values):
        return tf.distribute.get_replica_context().all_reduce("SUM", values)

    def in_replicas():
        return strategy.experimental_local_results(strategy.run(all_reduce, (values,)))[-1]

    def across():
        return {
            "reduce": {name: strategy.reduce("SUM", x, None) for name, x in values.items()},
            "gather": {name: strategy.gather(x, 1) for name, x in values.items()},
            "flags": strategy.gather(uneven, 0),
        }

    results = tf.function(across, autograph=False)()
    results["eager"] = in_replicas()
    results["traced"] = tf.function(in_replicas, autograph=False)()
    return tf.nest.map_structure(lambda x: x.numpy(), results)


def check(results):
    first, second = parts(0), parts(1)
    for name in DTYPES.split():
        joined = np.concatenate([first[name], second[name]], 1)
        np.testing.assert_array_equal(results["gather"][name], joined, strict=True)
        for way in ("reduce", "eager", "traced"):
            total = first[name] + second[name]
            np.testing.assert_array_equal(results[way][name], total, f"{way} {name}", strict=True)
    np.testing.assert_array_equal(results["flags"], [*flags(0), *flags(1)], strict=True)


def test_on_one_worker():
    check(collect(mirrored()))


def worker(rank):
    return collect(shared_vars.MultiWorkerMirroredStrategy())


def test_on_two_workers(run_cluster):  # noqa: F811
    for results in run_cluster(worker):
        check(results)


def test_strings_are_refused_by_name():
    strategy = mirrored()
    words = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(["a"]))
    with pytest.raises(TypeError, match="cannot exchange string values"):
        strategy.gather(words, 0)


@pytest.mark.parametrize("replicas", [2, 3])
@pytest.mark.parametrize(
    "kind", [tf.distribute.HierarchicalCopyAllReduce, tf.distribute.NcclAllReduce]
)
def test_chosen_all_reduces_take_several_dtypes_and_any_number_of_devices(kind, replicas):
    if EMULATED and kind is tf.distribute.NcclAllReduce:
        pytest.skip("emulated GPUs have no NCCL")
    strategy = mirrored(replicas, cross_device_ops=kind())
    dtypes = [tf.float32, tf.float64, tf.bfloat16, tf.float32]

    def across(strategy, values):
        return strategy.extended.batch_reduce_to("SUM", [(x, x) for x in values])

    def replica():
        context = tf.distribute.get_replica_context()
        values = [tf.cast(context.replica_id_in_sync_group + 1, x) for x in dtypes]
        return context.merge_call(across, (values,))

    sums = tf.function(lambda: strategy.run(replica), autograph=False)()
    expected = [sum(range(replicas + 1))] * replicas
    assert [[float(tf.cast(x, tf.float32)) for x in each.values] for each in sums] == [
        expected
    ] * len(dtypes)
