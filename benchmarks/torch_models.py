"""The perceptron and the encoder in PyTorch, under its DistributedDataParallel."""

from __future__ import annotations

import functools
import itertools
import os
import time
from typing import Any

import numpy as np
import torch
from torch import distributed, nn


class _Encoder(nn.Module):
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, width), nn.Embedding(512, width)
        blocks = [
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, "gelu", batch_first=True)
            for _ in range(6)
        ]
        self.blocks, self.head = nn.Sequential(nn.LayerNorm(width), *blocks), nn.Linear(width, 2)

    def forward(self, tokens: Any) -> Any:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head(self.blocks(x).mean(1))


def _perceptron(widths: tuple[int, ...] = (784, 256, 128, 128, 128, 10)) -> nn.Module:
    pairs = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*list(itertools.chain(*pairs))[:-1])


def join(addresses: list[str], index: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // len(addresses)))
    distributed.init_process_group(
        "gloo", f"tcp://{addresses[0]}", world_size=len(addresses), rank=index
    )


@functools.lru_cache(maxsize=1)
def _model(name: str) -> tuple[Any, Any]:
    model = nn.parallel.DistributedDataParallel(_Encoder() if name == "encoder" else _perceptron())
    return model, torch.optim.AdamW(model.parameters())


def train(name: str, x: np.ndarray, y: np.ndarray, size: int) -> list[float]:
    """Trains on this worker's part of each batch, and returns when each step ended."""
    model, optimizer = _model(name)
    own, ends = slice(distributed.get_rank(), None, distributed.get_world_size()), []
    for inputs, labels in zip(torch.from_numpy(x).split(size), torch.from_numpy(y).split(size)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[own]), labels[own]).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return ends
