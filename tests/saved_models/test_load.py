"""`shared_vars.load`."""

import shutil

import pytest
import tensorflow as tf

import shared_vars
from tests.saved_models import exports
from tests.saved_models.serving import proto, values
from tests.support import DEVICE_TYPE, executed, mirrored

X = tf.constant([1.0, 2.0])
BOTH = {"_VarHandlesOp", "_ReadVariablesOp"}


def run(call):
    """A call's values, and the ops that the runtime ran for it."""
    outputs = []
    ops = executed(lambda: outputs.append(values(call())))
    return outputs[0], set(ops)


@pytest.mark.parametrize("export", exports.INPUTS)
def test_signatures_take_the_merged_path(exported, export):
    path, x = exported(export), tf.constant(exports.INPUTS[export])
    stock = tf.saved_model.load(str(path), ["serve"])
    expected, ops = run(lambda: stock.signatures["serving_default"](x=x))
    assert "_VarHandlesOp" not in ops
    loaded = shared_vars.load(path, tags=["serve"])
    outputs, ops = run(lambda: loaded.signatures["serving_default"](x=x))
    assert outputs == expected
    assert "_VarHandlesOp" in ops


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("off", set()), ("auto", {"_VarHandlesOp"} if DEVICE_TYPE == "CPU" else BOTH), ("all", BOTH)],
)
def test_modes(exported, mode, expected):
    loaded = shared_vars.load(exported(exports.line), merge=mode)
    outputs, ops = run(lambda: loaded.call(X))
    assert outputs == [3.0, 5.0]
    assert ops & BOTH == expected


def test_functions_are_found_wherever_they_are_kept(xla, tmp_path):
    w, b = tf.Variable(2.0), tf.Variable(1.0)

    def line(**options):
        return tf.function(lambda x: w * x + b, [tf.TensorSpec([None])], **options)

    root = tf.Module()
    root.weights, root.child = [w, b], tf.Module()
    root.child.parent, root.child.call = root, line()
    root.listed, root.keyed = [line()], {"a": (line(),)}
    root.concrete, root.__call__ = line().get_concrete_function(), line()
    root.compiled = line(jit_compile=True)
    tf.saved_model.save(root, str(tmp_path))

    loaded = shared_vars.load(tmp_path)
    nested = loaded.child.call, loaded.listed[0], loaded.keyed["a"][0]
    for call in (*nested, loaded, loaded.concrete, loaded.compiled):
        outputs, ops = run(lambda call=call: call(X))
        assert outputs == [3.0, 5.0]
        assert "_VarHandlesOp" in ops


def test_weights_are_live_and_loads_are_apart(exported):
    first, second = (shared_vars.load(exported(exports.stateful), merge="all") for _ in range(2))
    words = tf.constant(["two", "1"])
    assert values(first.score(words)) == {"y": [130.5, 20.5]}
    assert values(first.signatures["bump"]()) == {"before": 10.0, "after": 21.0}
    first.scores.assign([0.0, 1.0, 2.0])
    assert values(first.score(words)) == {"y": [140.5, 20.5]}
    assert values(second.score(words)) == {"y": [130.5, 20.5]}


@pytest.mark.parametrize("traced", [False, True])
def test_fine_tuning_and_saving_again(exported, tmp_path, traced):
    loaded = shared_vars.load(exported(exports.line), merge="all")
    assert "_ReadVariablesOp" in run(lambda: loaded.call(X))[1]

    def step():
        with tf.GradientTape() as tape:
            loss = loaded.call(X) + loaded.signatures["serving_default"](X)["output_0"]
        for weight, slope in zip((loaded.w, loaded.b), tape.gradient(loss, (loaded.w, loaded.b))):
            weight.assign_sub(0.5 * slope)

    (tf.function(step) if traced else step)()
    assert values(loaded.call(X)) == [-2.0, -3.0]
    tf.saved_model.save(loaded, str(tmp_path), loaded.signatures)
    assert b"_VarHandlesOp" not in proto(tmp_path).SerializeToString()
    again = tf.saved_model.load(str(tmp_path))
    assert values(again.call(X)) == [-2.0, -3.0]
    assert values(again.signatures["serving_default"](X)) == {"output_0": [-2.0, -3.0]}


@pytest.mark.parametrize("export", [exports.line, exports.tf1])
def test_a_model_that_the_command_merged(exported, merged, tmp_path, export):
    path, _ = merged(exported(export), "--merge=all", "--noverify")
    stock = tf.saved_model.load(str(exported(export)), ["serve"])
    expected = values(stock.signatures["serving_default"](X))
    loaded = shared_vars.load(path, tags="serve")
    outputs, ops = run(lambda: loaded.signatures["serving_default"](X))
    assert outputs == expected
    assert "_VarHandlesOp" in ops

    signature = loaded.signatures["serving_default"]
    tf.saved_model.save(loaded, str(tmp_path / "again"), signature)
    again = tf.saved_model.load(str(tmp_path / "again"))
    assert values(again.signatures["serving_default"](X)) == expected


def test_in_a_strategy(exported):
    strategy = mirrored()
    with strategy.scope():
        loaded = shared_vars.load(exported(exports.line))
    assert values(loaded.signatures["serving_default"](X)) == {"output_0": [3.0, 5.0]}
    loaded.b.values[1].assign(10.0)
    for call in (loaded.call, lambda x: loaded.call(x), loaded.signatures["serving_default"]):
        results = strategy.experimental_local_results(strategy.run(call, (X,)))
        assert values(tf.nest.flatten(results)[0]) == [3.0, 5.0]
        assert values(tf.nest.flatten(results)[1]) == [12.0, 14.0]


def test_explain_takes_a_loaded_function(exported):
    loaded = shared_vars.load(exported(exports.line))
    for call in (loaded.call, loaded.signatures["serving_default"]):
        report = shared_vars.explain(call, X)
        assert [device.handles_merged for device in report.devices.values()] == [2]
        assert not report.notes


def test_load_options(copied):
    path = copied(exports.line)
    shutil.rmtree(path / "variables")
    skip = {"experimental_skip_checkpoint": True}
    for options in (skip, {"options": tf.saved_model.LoadOptions(**skip)}):
        loaded = shared_vars.load(path, **options)
        loaded.w.assign(3.0), loaded.b.assign(0.0)
        assert values(loaded.call(X)) == [3.0, 6.0]
    with pytest.raises(OSError, match="variables are missing"):
        shared_vars.load(path)
    with pytest.raises(TypeError, match="not both"):
        shared_vars.load(path, options=tf.saved_model.LoadOptions(), **skip)


def test_paths(copied, tmp_path):
    path = copied(exports.line, "modèle à moi/7")
    tf.saved_model.save(tf.saved_model.load(str(path)), "ram://line/3")
    for given in (path.parent, path / "saved_model.pb", bytes(path), "ram://line/3"):
        loaded = shared_vars.load(given)
        assert values(loaded.call(X)) == [3.0, 5.0]


def test_errors_name_the_cause(exported, copied, tmp_path):
    with pytest.raises(OSError, match="does not exist"):
        shared_vars.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="merge must be"):
        shared_vars.load(exported(exports.line), merge=True)
    with pytest.raises(ValueError, match="tags"):
        shared_vars.load(exported(exports.line), tags="train")
    with pytest.raises(TypeError, match="tgas"):
        shared_vars.load(exported(exports.line), tgas="serve")

    path = copied(exports.line)
    (path / "saved_model.pbtxt").write_text(str(proto(path)), "utf-8-sig")
    (path / "saved_model.pb").write_bytes((path / "saved_model.pb").read_bytes()[:-9])
    with pytest.raises(OSError, match="truncated"):
        shared_vars.load(path)
    (path / "saved_model.pb").unlink()
    with pytest.raises(OSError, match="byte order mark"):
        shared_vars.load(path)
