"""The example, run as a user would run it."""

import contextlib
import io
import json
import re
import runpy
import sys

from tests.support import run_python

SCRIPT = "examples/multi_worker.py"


def as_one_worker(rank, arguments):
    """With TF_CONFIG set, as on a real cluster."""
    sys.argv = [SCRIPT, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        runpy.run_path(SCRIPT, run_name="__main__")
    return output.getvalue()


def test_the_example_trains_resumes_and_shows_a_real_tf_config(run_cluster, tmp_path):
    first = run_python(SCRIPT, f"--checkpoints={tmp_path}", "--epochs=2")
    second, _ = run_cluster(as_one_worker, arguments=[f"--checkpoints={tmp_path}", "--epochs=8"])

    configs = [json.loads(text) for text in re.findall(r"TF_CONFIG='(.*)'", first)]
    assert [config["task"]["index"] for config in configs] == [0, 1]
    assert configs[0]["cluster"] == configs[1]["cluster"]
    assert re.findall(r"Epoch (\d+)/", first + second) == [str(epoch) for epoch in range(1, 9)]
    assert "their copies agree" in second
    assert float(re.search(r"accuracy: ([\d.]+)%", second).group(1)) > 95
