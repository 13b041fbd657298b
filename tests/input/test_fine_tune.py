"""The fine-tuning example, on a tiny random model."""

import json
import re

import numpy as np
import pytest

from tests.support import run_python

safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("huggingface_hub")

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film"]
WIDTH = 8


def write_model(folder):
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 4,
        "pad_token_id": 0,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    (folder / "config.json").write_text(json.dumps(config))

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))

    random, block = np.random.default_rng(0), "encoder.layer.0"
    weights = {
        f"embeddings.{kind}_embeddings.weight": random.normal(size=(rows, WIDTH))
        for kind, rows in {"word": len(WORDS), "position": 4, "token_type": 2}.items()
    }
    attention = [f"attention.self.{part}" for part in ("query", "key", "value")]
    for name in [*attention, "attention.output.dense", "intermediate.dense", "output.dense"]:
        weights[f"{block}.{name}.weight"] = random.normal(scale=0.1, size=(WIDTH, WIDTH))
        weights[f"{block}.{name}.bias"] = np.zeros(WIDTH)
    for name in ("embeddings", f"{block}.attention.output", f"{block}.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(WIDTH)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(WIDTH)
    weights = {name: value.astype("float32") for name, value in weights.items()}
    safetensors.save_file(weights, folder / "model.safetensors")


def test_a_users_model_learns_a_users_file(tmp_path):
    write_model(tmp_path)
    data = tmp_path / "reviews.csv"
    data.write_text("text,label\r\n" + '"good, film",yes\r\nbad film,no\r\n' * 50, "utf-8-sig")
    options = [
        "--length=4",
        "--batch_size=4",
        "--learning_rate=0.05",
        "--replicas=2",
        "--nocompare",
    ]
    output = run_python("examples/fine_tune.py", f"--model={tmp_path}", f"--data={data}", *options)
    assert "80 rows to train on, 20 held out, 2 classes" in output
    assert re.search(r"shared_vars +100.0% .* MiB", output)
