"""Each frame, closure and attribute that we look for by name is found in this version.

Those lookups give None or False for a name that is gone, so each is shown to find something.
"""

import ast
import re
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.trainers import data_adapters
from tensorflow.python.distribute import collective_all_reduce_strategy

from shared_vars._tf import (
    autograph,
    dataset_graphs,
    distribute,
    func_graphs,
    keras_fit,
    keras_functions,
    keras_layers,
    keras_optimizers,
    keras_owners,
    keras_trainer,
    runtime,
    variable_makers,
)
from tests.support import ROOT, devices, mirrored

pytestmark = pytest.mark.quick
X = np.ones((4, 1), "float32")


def recorded(monkeypatch, name):
    """What a lookup returns, from now on."""
    lookup, found = getattr(keras_trainer, name), []

    def record(*args):
        found.append(lookup(*args))
        return found[-1]

    # The lookups pass over the package's own frames, so this one must look like those.
    monkeypatch.setattr(
        keras_trainer,
        name,
        type(record)(record.__code__, {"__name__": "shared_vars.test"}, closure=record.__closure__),
    )
    return found


def use(library, strategy, **options):
    with strategy.scope():
        model = library.Sequential([library.Input((1,)), library.layers.Dense(1)])
        model.compile("sgd", "mse", **options)
    loops = []

    class Looking(library.callbacks.Callback):
        def on_train_begin(self, logs=None):
            loops.extend(keras_fit.running_loops())

        on_test_begin = on_predict_begin = on_train_begin

    model.fit(X, X, callbacks=[Looking()], verbose=0)
    model.evaluate(X, X, callbacks=[Looking()], verbose=0)
    model.predict(X, callbacks=[Looking()], verbose=0)
    assert [(x.name, x.is_tf_keras, x.model, x.epochs is not None) for x in loops] == [
        (name, library is tf_keras, model, True) for name in ("fit", "evaluate", "predict")
    ]
    assert keras_owners.is_tf_keras_model(model) == (library is tf_keras)
    return model


def test_the_trainer_is_seen_to_read_datasets_and_to_make_steps(monkeypatch):
    callers = recorded(monkeypatch, "caller")
    model = use(keras, mirrored())
    assert all(caller.model is model for caller in callers)
    assert {caller.method for caller in callers} == {
        "_maybe_symbolic_build",
        "fit",
        "evaluate",
        "predict",
    }
    for made in (model.train_function, model.test_function, model.predict_function):
        assert keras_functions.steps_of(made).model is model


def test_the_steps_of_tf_keras_are_known(monkeypatch):
    steps, by_keras = recorded(monkeypatch, "step_of"), recorded(monkeypatch, "is_running_step")
    model = use(tf_keras, mirrored())
    assert (steps, by_keras) == ([], [])  # Its functions were specialized, and never traced.
    assert [int(x) for x in (model._train_counter, model._test_counter)] == [1, 1]
    model.run_eagerly = True
    for loop in (model.fit, model.evaluate, model.predict):
        model.train_function = model.test_function = model.predict_function = None
        loop(X, *[X] * (loop != model.predict), verbose=0)
    assert set(steps) == {(model, f"{name}_step") for name in ("train", "test", "predict")}
    assert set(by_keras) == {True}


def test_keras_lets_us_compile_with_xla(recwarn):
    with mirrored().scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
    assert keras_trainer.wants_xla(model)
    assert not [x for x in recwarn if "jit_compile" in str(x.message)]


def test_the_global_seed_generator_is_seen_being_made():
    seen = []

    def creator(next_creator, **arguments):
        seen.append(keras_trainer.is_making_global_seed())
        return next_creator(**arguments)

    keras.utils.clear_session(free_memory=False)
    with tf.variable_creator_scope(creator):
        keras.random.SeedGenerator(1)
        keras.random.normal([1])
    assert seen == [False, True]


def mirrored_copy():
    with mirrored().scope():
        variable = tf.Variable(1.0)
    return variable.values[1]


def copy_made_in_a_function():
    strategy, made = mirrored(), []

    def make():
        with strategy.scope():
            made.extend([] if made else [tf.Variable(1.0)])

    tf.function(make, autograph=False)()
    return made[0].values[1]


def built(instance, *shape):
    instance.build(*shape)
    return instance


def optimizer(**options):
    return built(keras.optimizers.Adam(**options), [keras.Variable(X)])


def traced():
    """A tf.function that has been traced."""
    function = tf.function(lambda: tf.constant(1), autograph=False)
    function()
    return function


def graph_with_python():
    call = tf.function(lambda: tf.py_function(int, [], tf.int32), autograph=False)
    graph = call.get_concrete_function().graph
    # An older TensorFlow keeps the function for ever, in the outermost graph.
    return graph if hasattr(graph, "_py_funcs_used_in_graph") else graph.outer_graph


def rows():
    return tf.data.Dataset.from_tensor_slices(X)


def distributed():
    return tf.distribute.MirroredStrategy(devices()).experimental_distribute_dataset(
        rows().batch(2)
    )


def generator_adapter():
    adapter = data_adapters.get_data_adapter((X, X) for _ in range(2))
    adapter.get_tf_dataset()
    return adapter


def tracked():
    module = tf.Module()
    module._maybe_initialize_trackable()
    return module


def mixed_precision_weight():
    return built(tf_keras.layers.Dense(1, dtype="mixed_float16"), (1, 1)).kernel


def stock_extended():
    return tf.distribute.MirroredStrategy(devices()).extended


# Attributes that we read with a default, or write, so that a new name would raise no error. Each
# entry makes an object of TensorFlow's or Keras's, and lists those that it must have.
ATTRIBUTES = [
    (lambda: tf.Variable(1.0).handle, "_handle_data _parent_trackable"),
    (lambda: tf.Variable(1.0), "_distribute_strategy _save_slice_info _unique_id"),
    (copy_made_in_a_function, "_distributed_container"),
    (lambda: mirrored_copy().handle, "_distributed_container"),
    (tracked, "_self_update_uid _restore_from_tensors"),
    (traced, "_created_variables _function_cache _function_captures _name"),
    (traced, "_variable_creation_config _no_variable_creation_config"),
    (lambda: traced().get_concrete_function().graph, "_add_control_dependencies captures"),
    (lambda: traced().get_concrete_function().graph, "outer_graph"),
    (lambda: traced().get_concrete_function().inference_fn, "function_type graph"),
    (lambda: traced().get_concrete_function().outputs[0].op, "_gradient_function"),
    (graph_with_python, "_py_funcs_used_in_graph"),
    (stock_extended, "_collective_keys _collective_ops _cross_device_ops _get_cross_device_ops"),
    (stock_extended, "_retrace_functions_for_each_device"),
    (lambda: stock_extended()._collective_ops, "_lock _options"),
    (lambda: stock_extended()._collective_ops._launchers[0], "_collective_keys _group_key"),
    (lambda: stock_extended()._collective_ops._launchers[0], "_options _ordering_token"),
    (lambda: tf.distribute.MirroredStrategy, "_collective_key_base"),
    (distributed, "_cardinality _cloned_datasets"),
    (lambda: iter(distributed()), "_element_spec"),
    (rows, "_variant_tensor"),
    (generator_adapter, "_first_batches generator"),
    (lambda: keras.Variable(X), "_initializer _value overwrite_with_gradient"),
    (keras.layers.StringLookup, "_ensure_known_vocab_size _frozen_vocab_size"),
    (tf_keras.layers.StringLookup, "_ensure_known_vocab_size _frozen_vocab_size"),
    (lambda: keras.Sequential(), "_initial_epoch _jit_compile"),
    (lambda: keras.callbacks.BackupAndRestore("unused"), "_current_epoch"),
    (lambda: optimizer(gradient_accumulation_steps=2), "_accumulated_gradients"),
    (lambda: optimizer(use_ema=True), "_model_variables_moving_average"),
    (mixed_precision_weight, "_variable"),
]
# Those that the package itself sets.
OURS = {"_copy_of", "_groups", "_planner", "_settings", "_sharded_variable"}
# Those that other tests here, or in sharing/test_private_names.py, show to be there.
TESTED_APART = {"_id_in_cluster", "_is_default", "_is_excluded_from_weight_decay"}


def test_attributes_whose_absence_would_go_unnoticed():
    missing = []
    for make, names in ATTRIBUTES:
        owner = make()
        missing += [(owner, name) for name in names.split() if not hasattr(owner, name)]
    assert missing == []


def test_every_private_attribute_that_is_read_with_a_default_is_listed():
    asked = set()
    for file in (ROOT / "shared_vars").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                is_soft = (node.func.id, len(node.args)) in (("hasattr", 2), ("getattr", 3))
                if is_soft and isinstance(node.args[1], ast.Constant):
                    asked.add(node.args[1].value)
    listed = {name for _, names in ATTRIBUTES for name in names.split()}
    assert {name for name in asked if re.match("_[a-z]", name)} - listed == OURS | TESTED_APART


def test_attributes_that_only_a_cluster_sets():
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    names = extended._initialize_multi_worker.__code__.co_names
    assert {"_id_in_cluster", "_collective_keys", "_cross_device_ops"} <= set(names)
    assert "_enable_check_health" in names
    has_barrier = hasattr(
        tf.compat.v1.ConfigProto().experimental.coordination_config, "cluster_register_with_barrier"
    )
    assert has_barrier or tuple(map(int, tf.__version__.split(".")[:2])) < (2, 19)


def test_the_modules_by_which_frames_are_recognized():
    prefixes = runtime._IDENTIFY_BY_HANDLE
    assert [x for x in prefixes if x.rstrip(".") not in sys.modules] == []


def test_a_replicas_thread_and_the_graphs_that_it_opens():
    strategy, seen = mirrored(1), {}

    def look(place):
        graph = tf.compat.v1.get_default_graph()
        seen[place] = distribute.in_replicas_own_graph(), graph.is_control_flow_graph
        return tf.constant(0)

    def step(x):
        look("step")
        tf.cond(x > 0, lambda: look("cond"), lambda: x)
        assert threading.current_thread().in_eager is False
        assert tf.compat.v1.get_default_graph().experimental_acd_manager.run_independently

    tf.function(lambda x: strategy.run(step, (x,)), autograph=False)(tf.constant(1))
    assert seen == {"step": (True, False), "cond": (False, True)}


def test_the_name_of_a_functions_gradient():
    graphs = []

    @tf.custom_gradient
    def identity(x):
        return x + 0, lambda up: graphs.append(tf.compat.v1.get_default_graph().name) or up

    x = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = tf.function(identity, autograph=False)(x + 0)
    tape.gradient(y, x)
    assert any("__backward" in name for name in graphs)


def test_a_step_is_found_inside_autographs_wrappers():
    def step():
        pass

    for wrapped in (
        autograph.always_converted(step),
        tf.autograph.experimental.do_not_convert(step),
    ):
        assert wrapped is not step
        assert func_graphs.without_autograph(wrapped) is step


def test_the_stages_of_a_dataset():
    def stage(dataset):
        found = dataset_graphs.stage_of(dataset)
        return found.kind, [x.numpy().tolist() for x in found.data]

    assert stage(rows()) == ("TensorSlice", [X.tolist()])
    assert stage(tf.data.Dataset.from_tensors(1)) == ("Tensor", [1])
    assert stage(rows().shuffle(2, seed=7)) == ("Shuffle", [])
    drawn = tf.data.Dataset.random(seed=7, rerandomize_each_iteration=True)
    assert stage(drawn) == ("Random", [])
    assert stage(tf.compat.v1.data.Dataset.range(2))[0] == "Range"
    assert stage(tf.data.TextLineDataset("unread"))[0] == "FlatMap"
    kinds = {
        "Concatenate": rows().concatenate(rows()),
        "Repeat": rows().repeat(),
        "ParallelMap": rows().map(tf.identity, num_parallel_calls=2),
        "Variant": tf.data.experimental.from_variant(rows()._variant_tensor, rows().element_spec),
    }
    assert [stage(dataset)[0] for dataset in kinds.values()] == list(kinds)


def test_weight_decay_is_known_before_an_optimizer_is_built():
    adam, variables = keras.optimizers.AdamW(), [keras.Variable(X), keras.Variable(X)]
    adam.exclude_from_weight_decay(variables[:1])
    assert [keras_optimizers.decays(adam, x) for x in variables] == [False, True]


def test_the_keras_variable_that_is_making_its_value():
    seen = []

    def creator(next_creator, **arguments):
        seen.append(variable_makers.keras_weight_and_layer()[0])
        return next_creator(**arguments)

    with tf.variable_creator_scope(creator):
        made = [keras.Variable(X), keras.Variable("ones", ())]
        tf.Variable(X)
    assert list(map(id, seen)) == list(map(id, [*made, None]))


def test_ops_without_a_seed_draw_from_the_generator_that_we_set():
    generator = keras.random.SeedGenerator(1)
    before = generator.state.numpy().tolist()
    keras_layers.set_global_seed_generator(generator)
    keras.random.normal([1])
    keras_layers.set_global_seed_generator(None)
    assert generator.state.numpy().tolist() != before
