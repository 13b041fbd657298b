"""The example, run as a user would run it."""

import json
import re

from tests.support import run_python


def test_the_example_trains_resumes_and_shows_a_real_tf_config(tmp_path):
    command = ["examples/multi_worker.py", f"--checkpoints={tmp_path}"]
    first = run_python(*command, "--epochs=2")
    second = run_python(*command, "--epochs=8")

    configs = [json.loads(text) for text in re.findall(r"TF_CONFIG='(.*)'", first)]
    assert [config["task"]["index"] for config in configs] == [0, 1]
    assert configs[0]["cluster"] == configs[1]["cluster"]
    assert re.findall(r"Epoch (\d+)/", first + second) == [str(epoch) for epoch in range(1, 9)]
    assert "their copies agree" in second
    assert float(re.search(r"accuracy: ([\d.]+)%", second).group(1)) > 95
