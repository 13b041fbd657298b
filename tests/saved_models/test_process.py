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
import sys
sys.modules["shared_vars"] = None  # Importing it now fails.
import tensorflow as tf
for path in sys.argv[1:]:
    print(tf.saved_model.load(path, "serve").signatures["serving_default"](tf.constant([3.0])))
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        signature = meta_graph.signature_def["serving_default"]
        (x,), (y,) = signature.inputs.values(), signature.outputs.values()
        print("session", session.run(y.name, {x.name: [3.0]}))
"""


def start(*args):
    command = [sys.executable, "-m", "shared_vars", *map(str, args)]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return subprocess.Popen(command, cwd=ROOT, env=plain, stderr=subprocess.PIPE, text=True)


def test_plain_tensorflow_opens_the_result(exported, merged, tmp_path):
    out = run_python("-m", "shared_vars", "merge", exported(exports.line), tmp_path / "tf2")
    assert "serving_default: identical" in out
    tf1, _ = merged(exported(exports.tf1), "--merge=all", "--noverify")
    lines = run_python("-c", PLAIN_SERVER, tmp_path / "tf2", tf1).splitlines()
    assert lines[1::2] == ["session [7.]", "session [24.]"]
    assert "[7.]" in lines[0]
    assert "[24.]" in lines[2]


def test_bad_input_is_one_line_and_a_failure(tmp_path):
    with start("inspect", tmp_path / "absent") as process:
        errors = process.communicate()[1]
    assert process.returncode == 1
    assert errors == f"shared-vars: {tmp_path}/absent does not exist.\n"


def test_a_failure_after_tensorflow_has_run_is_one_line(copied, tmp_path):
    source = copied(exports.line)
    data = source / "variables/variables.data-00000-of-00001"
    data.write_bytes(bytes(data.stat().st_size))
    with start("merge", source, tmp_path / "dst") as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert line.startswith("shared-vars: ")
    assert "checksum" in line.lower()


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_leaves_no_destination(exported, merged, tmp_path, kill):
    source = exported(exports.tf_keras)  # Its check takes long enough to interrupt.
    before = files(source)
    with start("merge", source, tmp_path / "dst") as process:
        while not os.listdir(tmp_path) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(kill)
        errors = process.communicate()[1]
    assert "Traceback" not in errors
    assert files(source) == before
    if kill == signal.SIGTERM:
        assert (process.returncode, os.listdir(tmp_path)) == (130, [])
    else:
        (left,) = os.listdir(tmp_path)
        assert left.startswith(".shared-vars-partial-")
        merged(source, "--noverify")


def test_a_crash_is_not_silent(exported, tmp_path):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # No core file in the checkout.
    with start("merge", exported(exports.tf_keras), tmp_path / "dst") as process:
        while not os.listdir(tmp_path) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal.SIGABRT)
        assert "Aborted" in process.communicate()[1]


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


def test_the_serving_example():
    out = run_python("examples/serve_merged.py", "--layers=3", "--steps=60", "--requests=5")
    assert "serving_default: identical" in out
    (before, after) = (float(x.split()[-1]) for x in out.splitlines() if "served error" in x)
    assert after < before / 5
