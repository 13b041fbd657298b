"""Valid programs whose replicas reach the same layers in different ways.

Each takes a `Kit` and the replica's number. A layer's label says which layer it is meant to be.
"""

import keras
import sonnet as snt
import tensorflow as tf
import tf_keras

PROGRAMS = []
X = [[1.0]]


class Gain(tf.Module):
    """A plain module that builds on its first call, and opens no name scope."""

    w = None

    def __call__(self, x):
        if self.w is None:
            self.w = tf.Variable(1.0)
        return x


class Chain:
    def __init__(self, parts, name=None):
        super().__init__(name=name)
        self.parts = parts

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x


class KerasChain(Chain, keras.Layer):
    def call(self, x):
        return self.forward(x)


class TfKerasChain(Chain, tf_keras.layers.Layer):
    def call(self, x):
        return self.forward(x)


class SonnetChain(Chain, snt.Module):
    def __call__(self, x):
        return self.forward(x)


class ModuleChain(Chain, tf.Module):
    def __call__(self, x):
        return self.forward(x)


# Name: a layer of one variable, and a layer that calls others.
FRAMEWORKS = {
    "keras": (lambda name: keras.layers.Dense(1, None, False, "ones", name=name), KerasChain),
    "tf_keras": (
        lambda name: tf_keras.layers.Dense(1, None, False, "ones", name=name),
        TfKerasChain,
    ),
    "sonnet": (lambda name: snt.Linear(1, False, snt.initializers.Ones(), name=name), SonnetChain),
    "module": (Gain, ModuleChain),
}
NAMINGS = {
    "unnamed": lambda label: None,
    "numbered": lambda label: f"fc_{label}",
    "named": lambda label: f"fc{label}",
}


class Kit:
    """Makes one replica's layers, and remembers them by label."""

    def __init__(self, framework, naming, shared=None):
        self._layer, self.chain = FRAMEWORKS[framework]
        self._name, self._made = NAMINGS[naming], {}
        self.shared = shared  # An unbuilt layer that every replica has.
        self.x = tf.constant(X)

    def layer(self, label):
        self._made[label] = self._layer(self._name(label))
        return self._made[label]

    def stack(self, count=3, start=0):
        return [self.layer(label) for label in range(start, start + count)]

    def build(self, layer):
        return layer.build((1, 1)) if hasattr(layer, "build") else layer(self.x)

    def variables(self):
        weights = {label: layer.variables for label, layer in self._made.items()}
        return {label: getattr(w[0], "_value", w[0]) for label, w in weights.items()}


def program(fn):
    PROGRAMS.append(fn)
    return fn


def forward(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def warm_up(layer, x):
    return layer(x)


def _early(style, who, which):
    def run(kit, replica):
        stack = kit.stack()
        if replica == who:
            style(kit, stack[which])
        for layer in stack:
            layer(kit.x)

    run.__name__ = f"replica_{who}_{style.__name__}_layer_{which}_early"
    program(run)


def calls(kit, layer):
    layer(kit.x)


def builds(kit, layer):
    kit.build(layer)


def probes(kit, layer):
    with tf.name_scope("probe"):
        warm_up(layer, kit.x)


for _style in (calls, builds, probes):
    for _who in (0, 1):
        for _which in (0, 1, 2):
            _early(_style, _who, _which)


@program
def same_code(kit, replica):
    forward(kit.stack(), kit.x)


@program
def warm_up_of_everything(kit, replica):
    stack = kit.stack()
    if replica == 0:
        forward(stack, kit.x)
    forward(stack, kit.x)


@program
def warm_up_of_the_first_two(kit, replica):
    stack = kit.stack()
    if replica == 0:
        forward(stack[:2], kit.x)
    forward(stack, kit.x)


@program
def each_replica_warms_up_another_layer(kit, replica):
    stack = kit.stack()
    warm_up(stack[replica], kit.x)
    forward(stack, kit.x)


@program
def early_call_among_local_variables(kit, replica):
    a, b, c = kit.stack()
    if replica == 0:
        a(kit.x)
    for layer in (a, b, c):
        layer(kit.x)


@program
def early_call_before_one_line(kit, replica):
    a, b = kit.stack(2)
    if replica == 0:
        a(kit.x)
    b(a(kit.x))


@program
def early_call_in_a_dict(kit, replica):
    heads = dict(zip("abc", kit.stack()))
    if replica == 0:
        heads["b"](kit.x)
    for head in heads.values():
        head(kit.x)


@program
def early_call_of_a_models_part(kit, replica):
    model = kit.chain(kit.stack())
    if replica == 0:
        model.parts[0](kit.x)
    model(kit.x)


@program
def early_call_of_a_models_part_on_the_second_replica(kit, replica):
    model = kit.chain(kit.stack())
    if replica == 1:
        model.parts[1](kit.x)
    model(kit.x)


@program
def early_call_of_a_block(kit, replica):
    blocks = [kit.chain(kit.stack(2, start)) for start in (0, 2)]
    if replica == 0:
        blocks[0](kit.x)
    forward(blocks, kit.x)


@program
def early_call_of_a_nested_block(kit, replica):
    model = kit.chain([kit.chain(kit.stack(2, start)) for start in (0, 2)])
    if replica == 0:
        model.parts[0](kit.x)
    model(kit.x)


@program
def model_against_its_parts(kit, replica):
    model = kit.chain(kit.stack())
    model(kit.x) if replica else forward(model.parts, kit.x)


@program
def parts_against_their_model(kit, replica):
    model = kit.chain(kit.stack())
    forward(model.parts, kit.x) if replica else model(kit.x)


@program
def build_against_call(kit, replica):
    for layer in kit.stack():
        layer(kit.x) if replica else kit.build(layer)


@program
def call_against_build(kit, replica):
    for layer in kit.stack():
        kit.build(layer) if replica else layer(kit.x)


@program
def loop_against_lines(kit, replica):
    a, b, c = kit.stack()
    c(b(a(kit.x))) if replica else forward([a, b, c], kit.x)


@program
def lines_against_loop(kit, replica):
    a, b, c = kit.stack()
    forward([a, b, c], kit.x) if replica else c(b(a(kit.x)))


@program
def towers_written_twice(kit, replica):
    if replica == 0:
        kit.layer(1)(kit.layer(0)(kit.x))
    else:
        kit.layer(1)(kit.layer(0)(kit.x))


@program
def helper_against_inline(kit, replica):
    a, b = kit.stack(2)
    a(kit.x) if replica else warm_up(a, kit.x)
    warm_up(b, kit.x)


@program
def inline_against_helper(kit, replica):
    a, b = kit.stack(2)
    warm_up(a, kit.x) if replica else a(kit.x)
    warm_up(b, kit.x)


@program
def last_layer_on_another_line(kit, replica):
    stack = kit.stack()
    forward(stack[: 2 + replica], kit.x)
    stack[2](kit.x)


@program
def tape_on_the_first_replica(kit, replica):
    stack = kit.stack()
    if replica == 0:
        with tf.GradientTape():
            forward(stack, kit.x)
    else:
        forward(stack, kit.x)


@program
def opposite_orders(kit, replica):
    stack = kit.stack()
    forward(reversed(stack) if replica else stack, kit.x)


@program
def second_replica_skips_a_layer(kit, replica):
    a, b = kit.layer(0) if replica == 0 else None, kit.layer(1)
    forward(filter(None, (a, b)), kit.x)


@program
def extra_layer_before_a_loop(kit, replica):
    if replica == 0:
        probe = kit.layer(9)
        probe(kit.x)
    forward(kit.stack(), kit.x)


@program
def extra_layer_in_a_growing_list(kit, replica):
    layers = []
    if replica == 0:
        layers.append(kit.layer(9))
        layers[-1](kit.x)
    for label in range(2):
        layers.append(kit.layer(label))
        layers[-1](kit.x)


@program
def extra_layer_after_a_loop(kit, replica):
    forward(kit.stack(), kit.x)
    if replica == 0:
        kit.layer(9)(kit.x)


@program
def shared_layer_before_a_loop(kit, replica):
    forward(kit.stack(), kit.shared(kit.x))


@program
def shared_layer_in_the_loop(kit, replica):
    forward([kit.shared, *kit.stack(2)], kit.x)


@program
def shared_layer_in_a_model(kit, replica):
    kit.chain([kit.shared, *kit.stack(2)])(kit.x)


@program
def shared_layer_and_an_early_call(kit, replica):
    stack, x = kit.stack(), kit.shared(kit.x)
    if replica == 0:
        stack[0](x)
    forward(stack, x)


@program
def models_named_by_a_counter(kit, replica):
    kit.chain(kit.stack(), f"tower_{replica}")(kit.x)


@program
def models_named_by_a_word(kit, replica):
    kit.chain(kit.stack(), ("left", "right")[replica])(kit.x)


@program
def scopes_named_by_a_word(kit, replica):
    with tf.name_scope(("left", "right")[replica]):
        forward(kit.stack(), kit.x)


@program
def early_call_under_a_towers_scope(kit, replica):
    with tf.name_scope(f"tower_{replica}"):
        stack = kit.stack()
        if replica == 0:
            stack[0](kit.x)
        forward(stack, kit.x)


@program
def merge_call_between_layers(kit, replica):
    stack = kit.stack()
    if replica == 0:
        stack[0](kit.x)
    for layer in stack:
        layer(kit.x)
        tf.distribute.get_replica_context().merge_call(lambda _: None)


def outcome(strategy, run, framework, naming, traced=False):
    """Returns "right", "wrong" or "refused"."""
    shared = Kit(framework, naming).layer(8)
    found = {}

    def step():
        replica = tf.distribute.get_replica_context()._replica_id
        if replica not in found:  # A function that makes variables is traced twice.
            kit = Kit(framework, naming, shared)
            run(kit, replica)
            found[replica] = kit.variables()

    try:
        strategy.run(tf.function(step, autograph=False) if traced else step)
    except RuntimeError as error:
        if type(error).__name__ != "VariableMismatchError":
            raise
        return "refused"
    right = all(variable is found[0][label] for label, variable in found[1].items())
    return "right" if right else "wrong"
