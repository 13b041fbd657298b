"""`load`."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf

from shared_vars._tf import saved_model_internals
from shared_vars.functions import capabilities
from shared_vars.functions.function import set_mode
from shared_vars.rewrite import Mode, checked_mode
from shared_vars.saved_models import locating, reading
from shared_vars.saved_models.errors import SavedModelError


def load(path: locating.Path, *, merge: Mode = "auto", **load_options: Any) -> Any:
    """`tf.saved_model.load`, with its signatures and restored functions on the merged path.

    The variables stay live. Tapes, enclosing traces and a later export get the functions as they
    were saved.

    >>> import tempfile
    >>> model = tf.Module()
    >>> model.w, model.b = tf.Variable(2.0), tf.Variable(1.0)
    >>> model.line = tf.function(lambda x: model.w * x + model.b, [tf.TensorSpec([])])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tf.saved_model.save(model, directory)
    ...     loaded = load(directory)
    >>> float(loaded.line(3.0))
    7.0

    Args:
        path: A SavedModel's directory, its `saved_model.pb`, or a folder with one numbered version.
        merge: "auto", "all" or "off".
        **load_options: `tags` and `options`, as for `tf.saved_model.load`. In place of `options`,
            the arguments of `tf.saved_model.LoadOptions` may be given by name.

    Raises:
        OSError: There is no whole SavedModel at `path`. The message says what is there.
    """
    mode = checked_mode(merge)
    tags, options = load_options.pop("tags", None), load_options.pop("options", None)
    if load_options and options is not None:
        raise TypeError(f"Give options or {', '.join(load_options)}, not both.")
    options = options or tf.saved_model.LoadOptions(**load_options)
    file = locating.graph_file(path)
    try:
        loaded = tf.saved_model.load(os.path.dirname(file), tags, options)
    except Exception as error:
        # Only now is it worth parsing the graph a second time, for an error that names the cause.
        if reading.read(file).has_byte_order_mark:
            raise SavedModelError(
                f"{file} starts with a byte order mark, which TensorFlow cannot parse. Save it as "
                "plain UTF-8, or load the copy that `shared-vars merge` writes."
            ) from error
        raise
    if mode == "off" or capabilities.missing_hook() is None:
        for function in saved_model_internals.restored_functions(loaded):
            set_mode(function, mode)
    return loaded
