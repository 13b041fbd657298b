"""Hugging Face's TensorFlow models, tiny and with random weights, work as on one device.

`./dev pretrained` runs these, since they need transformers 4.
"""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from shared_vars.variables import sharding
from shared_vars.variables.sharded import SplitVariable
from tests.sharding.twins import ONE_DEVICE, assert_close, sharded

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.soak

IDS = np.random.default_rng(0).integers(1, 99, (5, 6), "int32")
COMMON = {"vocab_size": 99, "initializer_range": 0.2}
BERT = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1}
BERT.update(num_attention_heads=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
GPT2 = {"n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 32, "pad_token_id": 0}
GPT2.update(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
FAMILIES = {
    "bert": ("TFBertForSequenceClassification", BERT, IDS[:, 0] % 2),
    "gpt2": ("TFGPT2LMHeadModel", GPT2, IDS),
}


@pytest.fixture(autouse=True)
def every_kernel_is_sharded(monkeypatch):
    monkeypatch.setattr(sharding, "SMALLEST_BYTES", 2048)


def loaded(family, folder):
    """A sharded model and a plain one, from the same files."""
    name, sizes, _ = FAMILIES[family]
    kind = getattr(transformers, name)
    tf_keras.utils.set_random_seed(0)
    first = kind(kind.config_class(**COMMON, **sizes))
    first(IDS)
    first.save_pretrained(folder)
    with sharded().scope():
        ours = kind.from_pretrained(folder)
    assert any(isinstance(x, SplitVariable) for x in ours.weights)
    assert_close(ours.get_weights(), first.get_weights(), 0)
    return ours, kind.from_pretrained(folder)


@pytest.mark.parametrize(("family", "safetensors"), [("bert", False), ("gpt2", True)])
def test_load_fit_and_save(family, safetensors, tmp_path):
    ours, alone = loaded(family, tmp_path / "before")
    for strategy, model in ((sharded(), ours), (ONE_DEVICE, alone)):
        with strategy.scope():
            model.compile(tf_keras.optimizers.SGD(0.1))
        batch = {"input_ids": IDS, "labels": FAMILIES[family][2]}
        model.fit(batch, batch_size=3, shuffle=False, verbose=0)
    ours.save_pretrained(tmp_path / "after", safe_serialization=safetensors)
    saved = type(ours).from_pretrained(tmp_path / "after")
    assert_close(saved.get_weights(), ours.get_weights(), 0)
    assert_close(saved.get_weights(), alone.get_weights(), 1e-3)


def test_generate_through_partition(tmp_path):
    ours, alone = loaded("gpt2", tmp_path)
    prompts = tf.constant(IDS[:2, :3])
    got = sharded().partition(ours.generate, jit_compile=True)(prompts, max_new_tokens=4)
    expected = alone.generate(prompts, max_new_tokens=4)
    np.testing.assert_array_equal(got, expected)
