"""Tiny Keras Hub models with random weights train and generate as on one device.

`./dev pretrained` runs these, since Keras Hub needs an older Keras than the other tests have.
"""

import re

import keras
import numpy as np
import pytest

from shared_vars.partition.rules import tensor_parallel
from shared_vars.variables import sharding
from tests.sharding.twins import ONE_DEVICE, assert_close, sharded
from tests.support import ROOT, mirrored, run_python

keras_hub = pytest.importorskip("keras_hub")
models, samplers = keras_hub.models, keras_hub.samplers

SIZES = {"vocabulary_size": 99, "num_layers": 1, "hidden_dim": 96, "intermediate_dim": 192}
HEADS = {"num_query_heads": 6, "num_key_value_heads": 3}
FAMILIES = {
    "gpt2": lambda: models.GPT2CausalLM(
        models.GPT2Backbone(**SIZES, num_heads=3, max_sequence_length=64, dropout=0)
    ),
    "llama": lambda: models.LlamaCausalLM(models.LlamaBackbone(**SIZES, **HEADS)),
    "gemma": lambda: models.GemmaCausalLM(models.GemmaBackbone(**SIZES, **HEADS, head_dim=16)),
}
SAMPLERS = {
    "greedy": samplers.GreedySampler,
    "beam": lambda: samplers.BeamSampler(2),
    "top_k": lambda: samplers.TopKSampler(20, seed=1),
    "top_p": lambda: samplers.TopPSampler(0.9, seed=1),
    "random": lambda: samplers.RandomSampler(seed=1),
    "contrastive": lambda: samplers.ContrastiveSampler(2),
}


@pytest.fixture(autouse=True)
def every_kernel_is_sharded(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_BYTES", 2048)
    monkeypatch.setattr(tensor_parallel, "LEAST_SAVING", 0)


def make(strategy, family, sampler="greedy", xla=False, change=None):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = FAMILIES[family]()
        random = np.random.default_rng(0)
        for weight in model.weights:  # With the first weights, a model only repeats its input.
            if len(weight.shape) > 1:
                weight.assign(random.normal(0, 0.2, weight.shape))
        if change == "lora":
            model.backbone.enable_lora(2)
        elif change:
            model.quantize(change)
        model.compile(keras.optimizers.SGD(0.1), sampler=SAMPLERS[sampler](), jit_compile=xla)
    return model


def prompts(rows):
    """They are of two lengths."""
    ids = np.random.default_rng(1).integers(1, 99, (rows, 7), "int32")
    given = np.arange(7) < 2 + np.arange(rows)[:, None] % 2
    return {"token_ids": ids * given, "padding_mask": given}


def assert_generate_alike(ours, alone, rows):
    """Returns what crosses between the devices. A second call goes on with a sampler's seed."""
    for _ in range(2):
        got, expected = (x.generate(prompts(rows), stop_token_ids=(5,)) for x in (ours, alone))
        np.testing.assert_equal(got, expected)
    assert len(np.unique(expected["token_ids"][0, 2:])) > 1
    run = ours.distribute_strategy.tracing_report().runs[-1]
    assert (run.step, run.compiled) == ("generate_step", ours.jit_compile)
    return run.exchanges


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("family", "sampler", "xla", "rows", "change"),
    [
        ("gpt2", "greedy", False, 1, "int8"),
        ("llama", "beam", False, 2, None),
        ("gemma", "top_k", True, 3, None),
        soak("gpt2", "beam", True, 1, None),
        soak("gpt2", "random", False, 4, "int4"),
        soak("gpt2", "contrastive", False, 2, None),
        soak("llama", "top_p", True, 1, "int4"),
        soak("llama", "greedy", True, 2, "float8"),
        soak("gemma", "top_k", False, 1, "int8"),
    ],
)
def test_generate_gathers_no_weight_and_no_cache(family, sampler, xla, rows, change):
    ours, alone = (make(x, family, sampler, xla, change) for x in (sharded(), ONE_DEVICE))
    exchanges = assert_generate_alike(ours, alone, rows)
    assert [x for x in exchanges if x.kind == "weight gather" and x.bytes > 6000] == []
    assert [x for x in exchanges if x.kind == "gather" and len(x.shape) > 2] == []


def test_generate_after_lora():
    ours, alone = (make(x, "gpt2", change="lora") for x in (sharded(), ONE_DEVICE))
    batch = prompts(2)
    for model in (ours, alone):
        model.fit(batch, batch["token_ids"], epochs=2, verbose=0)
    assert_close(ours.get_weights(), alone.get_weights(), 1e-3)
    assert "weight gather" not in {x.kind for x in assert_generate_alike(ours, alone, 1)}


def test_mirrored_replicas_exchange_only_tokens_and_when_to_stop():
    ours, alone = (make(x, "gpt2", "top_k") for x in (mirrored(2), ONE_DEVICE))
    exchanges = assert_generate_alike(ours, alone, 3)
    assert {x.dtype for x in exchanges} <= {"bool", "int32"}


@pytest.mark.soak
def test_the_example_learns_its_text():
    """This and the next test download distilgpt2."""
    before, after = run_python("examples/language_model.py", timeout=1800).split("After:")
    assert "ferry" not in before
    assert "at the museum today, so the ferry stays home." in after


@pytest.mark.soak
def test_the_example_in_the_docs(tmp_path):
    page = (ROOT / "docs" / "pretrained.md").read_text()
    (tmp_path / "page.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    assert "The ferry" in run_python(tmp_path / "page.py")
