"""Reads a BERT encoder, as Hugging Face stores it, into plain Keras layers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors
import tokenizers
from keras import layers, ops

FILES = ("config.json", "model.safetensors", "tokenizer.json")


def tokenize(folder: Path, texts: list[str], length: int) -> np.ndarray:
    """A row of `length` token ids for each text, cut or padded to fit."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    padding = {"length": length, "pad_id": config_of(folder)["pad_token_id"]}
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, which needs Python 3.11.
        tokenizer.truncation = tokenizers.Truncation(length)
        tokenizer.padding = tokenizers.Padding(**padding)
        tokenizer = tokenizer.compile()
    else:
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(**padding)
    return np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)], "int32")


def config_of(folder: Path) -> dict[str, Any]:
    """The model's settings. Raises a ValueError if they are not those of a plain BERT."""
    config = json.loads((folder / "config.json").read_bytes())
    kind = config.get("model_type"), config.get("hidden_act")
    if kind != ("bert", "gelu"):
        raise ValueError(
            f"{folder} must hold a bert model with gelu, not {kind[0]} with {kind[1]}."
        )
    return config


def sentence_encoder(folder: Path, length: int) -> keras.Model:
    """From `length` token ids to the mean of the tokens' final states, padding left out."""
    config = config_of(folder)
    if length > config["max_position_embeddings"]:
        raise ValueError(f"The model takes at most {config['max_position_embeddings']} tokens.")
    with safetensors.safe_open(folder / "model.safetensors", "np") as stored:
        parts = _Parts(config, stored)
        tokens = keras.Input((length,), dtype="int32")
        present = ops.not_equal(tokens, config["pad_token_id"])
        x = parts.embeddings(tokens)
        for index in range(config["num_hidden_layers"]):
            x = parts.block(f"encoder.layer.{index}", x, present)
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x, mask=present))


class _Parts:
    """Applies layers, and gives each the weights that are stored under a name."""

    def __init__(self, config: dict[str, Any], stored: Any) -> None:
        self._config, self._stored = config, stored
        # A checkpoint with a task's head keeps the encoder under this prefix.
        has_head = "bert.embeddings.word_embeddings.weight" in stored.keys()  # noqa: SIM118
        self._prefix = "bert." if has_head else ""

    def embeddings(self, tokens: Any) -> Any:
        zeros = ops.zeros_like(tokens)
        ids = {"word": tokens, "position": ops.cumsum(zeros + 1, axis=1) - 1, "token_type": zeros}
        vectors = []
        for kind, numbers in ids.items():
            table = self._read(f"embeddings.{kind}_embeddings.weight")
            vectors.append(_applied(layers.Embedding(*table.shape), [table], numbers))
        return self._dropout(self._normalized("embeddings", layers.add(vectors)))

    def block(self, name: str, x: Any, present: Any) -> Any:
        heads = self._config["num_attention_heads"]
        attention = layers.MultiHeadAttention(
            heads, x.shape[-1] // heads, dropout=self._config["attention_probs_dropout_prob"]
        )
        stages = ("self.query", "self.key", "self.value", "output.dense")
        weights = [w for stage in stages for w in self._linear(f"{name}.attention.{stage}")]
        attended = _applied(attention, weights, x, x, attention_mask=present[:, None, :])
        x = self._normalized(f"{name}.attention.output", x + self._dropout(attended))
        inner = self._dense(f"{name}.intermediate.dense", x, "gelu")
        outer = self._dense(f"{name}.output.dense", inner)
        return self._normalized(f"{name}.output", x + self._dropout(outer))

    def _dense(self, name: str, x: Any, activation: str | None = None) -> Any:
        kernel, bias = self._linear(name)
        return _applied(layers.Dense(len(bias), activation), [kernel, bias], x)

    def _normalized(self, name: str, x: Any) -> Any:
        weights = [self._read(f"{name}.LayerNorm.{part}") for part in ("weight", "bias")]
        layer = layers.LayerNormalization(epsilon=self._config["layer_norm_eps"])
        return _applied(layer, weights, x)

    def _dropout(self, x: Any) -> Any:
        return layers.Dropout(self._config["hidden_dropout_prob"])(x)

    def _linear(self, name: str) -> list[np.ndarray]:
        """PyTorch stores a kernel with its outputs first."""
        return [self._read(f"{name}.weight").T, self._read(f"{name}.bias")]

    def _read(self, name: str) -> np.ndarray:
        return self._stored.get_tensor(self._prefix + name)


def _applied(layer: layers.Layer, weights: list[np.ndarray], *inputs: Any, **options: Any) -> Any:
    """Calls a new layer, then sets its weights. Keras gives attention's heads their own axis."""
    outputs = layer(*inputs, **options)
    layer.set_weights([new.reshape(old.shape) for new, old in zip(weights, layer.weights)])
    return outputs
