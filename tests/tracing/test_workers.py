"""Workers need not agree on whether to share a trace."""

import tensorflow as tf

import shared_vars
from tests.multi_worker.conftest import launcher, run_cluster  # noqa: F401
from tests.support import per_replica


def reduce_and_gather(rank):
    strategy = shared_vars.MultiWorkerMirroredStrategy(trace_once=rank == 0)

    def step(x):
        context = tf.distribute.get_replica_context()
        count = context.all_reduce("SUM", tf.size(x))
        return context.all_reduce("SUM", [x, x * 2])[1] + context.all_gather(x, 0)[-1], count

    x = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant([float(context.replica_id_in_sync_group)])
    )
    results = tf.function(lambda x: strategy.run(step, (x,)))(x)
    return [per_replica(strategy, y) for y in results], strategy.tracing_report().runs[-1].shared


def test_collectives_match_although_only_one_worker_may_share(run_cluster):  # noqa: F811
    expected = [[[15.0], [15.0]], [4, 4]]
    assert run_cluster(reduce_and_gather, replicas=2) == [(expected, False), (expected, False)]
