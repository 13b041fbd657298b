"""The command as a process: signals, a full disk, memory, and a server without this package."""

import os
import resource
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest

from tests.saved_models import exports
from tests.saved_models.serving import Server, files
from tests.support import ROOT, run_python

PLAIN_SERVER = """
import runpy, sys
sys.modules["shared_vars"] = None  # Importing it now fails.
import tensorflow as tf
for path in sys.argv[1:]:
    print(tf.saved_model.load(path, "serve").signatures["serving_default"](tf.constant([3.0])))
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        signature = meta_graph.signature_def["serving_default"]
        (x,), (y,) = signature.inputs.values(), signature.outputs.values()
        print("session", session.run(y.name, {x.name: [3.0]}))
sys.argv[1:] = ["--layers=3", "--steps=60", "--requests=5"]
runpy.run_path("examples/serve_merged.py", run_name="__main__")
"""


def start(*args):
    command = [sys.executable, "-m", "shared_vars", *map(str, args)]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return subprocess.Popen(command, cwd=ROOT, env=plain, stderr=subprocess.PIPE, text=True)


def test_plain_tensorflow_opens_the_result_and_runs_the_serving_example(exported, merged):
    tf2, _ = merged(exported(exports.line), "--noverify", name="tf2")
    tf1, _ = merged(exported(exports.tf1), "--merge=all", "--noverify")
    lines = run_python("-c", PLAIN_SERVER, tf2, tf1).splitlines()
    assert lines[1:4:2] == ["session [7.]", "session [24.]"]
    assert "[7.]" in lines[0]
    assert "[24.]" in lines[2]

    assert "  serving_default: identical" in lines  # The example runs the command as a process.
    before, after = (float(line.split()[-1]) for line in lines if "served error" in line)
    assert after < before / 5


def test_a_failure_after_tensorflow_has_run_is_one_line(copied, tmp_path):
    source = copied(exports.line)
    data = source / "variables/variables.data-00000-of-00001"
    data.write_bytes(bytes(data.stat().st_size))
    with start("merge", source, tmp_path / "dst") as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert line.startswith("shared-vars: ")
    assert "checksum" in line.lower()


def interrupted(source, folder, kill):
    """The status and errors of a merge that gets a signal once it has begun to write."""
    before = files(source)
    with start("merge", source, folder / "dst") as process:
        while not os.listdir(folder) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(kill)
        errors = process.communicate()[1]
    assert "Traceback" not in errors
    assert files(source) == before
    return process.returncode, errors


def test_a_request_to_stop_leaves_nothing(exported, tmp_path):
    source = exported(exports.tf_keras)  # Its check takes long enough to interrupt.
    status, _ = interrupted(source, tmp_path, signal.SIGTERM)
    assert (status, os.listdir(tmp_path)) == (130, [])


def test_a_crash_is_not_silent_and_leaves_no_destination(exported, merged, tmp_path):
    """As after SIGKILL, nothing cleans up."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # No core file in the checkout.
    source = exported(exports.tf_keras)
    assert "Aborted" in interrupted(source, tmp_path, signal.SIGABRT)[1]
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".shared-vars-partial-")
    assert left.stat().st_mode & 0o077 == 0
    merged(source, "--noverify")


def test_a_write_that_runs_out_of_room_leaves_nothing(exported, refused, tmp_path):
    source, limits = exported(exports.line), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        line = refused("merge", source, tmp_path / "new/dst")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line == f"shared-vars: Cannot write {tmp_path}/new/dst: File too large."
    assert not os.listdir(tmp_path)


def test_variable_files_are_copied_as_a_stream(copied, merged):
    source, data = copied(exports.line), "variables/variables.data-00000-of-00001"
    os.truncate(source / data, 64 * 2**20)
    tracemalloc.start()
    try:
        path, _ = merged(source, "--noverify")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    assert (path / data).stat().st_size == 64 * 2**20
    assert Server(path)(x=[3.0]) == {"output_0": [7.0]}


@pytest.mark.parametrize("args", [[], ["merge", "only"], ["merge", "a", "b", "--merge=off"]])
def test_bad_usage(cli, capsys, args):
    with pytest.raises(SystemExit) as raised:
        cli(*args)
    assert raised.value.code == 2
    assert "usage: shared-vars" in capsys.readouterr().err
