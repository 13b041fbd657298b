"""The examples, run as a user runs them."""

import re

import pytest

from tests.support import needs_xla, run_python


@pytest.mark.parametrize("name", ["train_keras", "train_loop", "towers"])
def test_digits_are_learnt(name):
    output = run_python(f"examples/{name}.py")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 95
    evidence = {
        "train_keras": r"PU:1 +([1-9]\d*) of \d+",
        "train_loop": "The replicas agree with one device",
        "towers": "4 shared, 0 unclaimed",
    }
    assert re.search(evidence[name], output)


@needs_xla  # Keras compiles the step for a single GPU.
def test_only_our_strategy_trains_the_contrastive_model_like_one_device():
    output = run_python("examples/contrastive.py", "--epochs=2")
    alone, theirs, ours = map(float, re.findall(r"at most (\S+) from", output))
    assert alone == 0
    assert ours < 1e-3 < 0.1 < theirs


def test_recommender():
    output = run_python("examples/recommender.py", "--replicas=4", "--epochs=3")
    assert "sharded vectors/embeddings: 33,554,432 bytes" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 80


def test_wrong_weights():
    output = run_python("examples/wrong_weights.py", "--backbone=5", "--head=3")
    assert re.search(r"TensorFlow: +\[15.0, 25.0", output)
    assert re.search(r"shared_vars: +\[15.0(, 15.0)+\]", output)


def test_latency():
    output = run_python("examples/latency.py", "--layers=5", "--rounds=1")
    assert "10 of 10" in output
    assert "Same result: True" in output
