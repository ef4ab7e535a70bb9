"""Greedy decoding with an export of distilgpt2 that has a key-value cache."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.models import Tensors
from benchmarks.store import REPOSITORY, create_once, models_dir

HUB_ID = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE_NAMES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]

# "The quick brown fox jumps over the lazy"
PROMPT = (464, 2068, 7586, 21831, 18045, 625, 262, 16931)


def decoder_path() -> Path:
    def export(path: Path) -> None:
        command = [sys.executable, "-m", "benchmarks.export_decoder", str(path)]
        subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=True)

    return create_once(models_dir() / "distilgpt2-cache.onnx", export)


def generate(run: Callable[[Tensors], Tensors], count: int) -> list[int]:
    """The `count` likeliest tokens, one after another. Each run has a new shape."""
    empty = np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)
    past, new, tokens = {f"past.{name}": empty for name in CACHE_NAMES}, list(PROMPT), []
    for done in range(count):
        mask = np.ones((1, len(PROMPT) + done), np.int64)
        outputs = run({"input_ids": np.array([new]), "attention_mask": mask} | past)
        past = {f"past.{name}": outputs[f"present.{name}"] for name in CACHE_NAMES}
        new = [int(outputs["logits"][0, -1].argmax())]
        tokens += new
    return tokens
