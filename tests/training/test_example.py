"""The example, run as a user runs it."""

import re

from tests.support import needs_xla, run_python


@needs_xla  # Keras compiles the step for a single GPU.
def test_only_our_strategy_follows_one_device():
    output = run_python("examples/like_one_device.py", "--epochs=2")
    alone, theirs, ours = map(float, re.findall(r"at most (\S+) from", output))
    assert alone == 0
    assert ours < 1e-4 < 1e-2 < theirs
