"""The models of the inference benchmark and their example inputs.

`python -m benchmarks.models` fetches all of them, each with an .npz file of its inputs.
"""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.store import REPOSITORY, create_once, models_dir

Tensors = dict[str, NDArray[Any]]

IMAGE_SHAPE = (3, 224, 224)
SPECTROGRAM_SHAPE = (80, 3000)
SEQUENCE_LENGTH = 128
# Ordinary words in the vocabularies of both BERT and GPT-2.
TOKEN_RANGE = (1000, 30000)


@dataclass(frozen=True)
class ReferenceModel:
    """One without a `hub_id` is in `benchmarks.networks`, and has random weights."""

    name: str
    hub_id: str | None
    input_names: tuple[str, ...]
    batch: int = 1

    def path(self) -> Path:
        """The ONNX file, downloaded or exported on first use."""
        suffix = f"-batch-{self.batch}" if self.batch > 1 else ""
        return create_once(models_dir() / f"{self.name}{suffix}.onnx", self._fetch)

    def inputs(self, batch: int | None = None, length: int = SEQUENCE_LENGTH) -> Tensors:
        """Seeded inputs. Only MiniLM accepts sizes other than the defaults."""
        rng, batch = np.random.default_rng(0), batch or self.batch
        return {name: _example_input(name, batch, length, rng) for name in self.input_names}

    def inputs_path(self) -> Path:
        path = models_dir() / f"{self.name}.inputs.npz"
        return create_once(path, lambda draft: save_tensors(draft, self.inputs()))

    def _fetch(self, path: Path) -> None:
        # A child process keeps PyTorch's threads and memory out of the one that measures.
        print(f"exporting {self.name}", file=sys.stderr)
        arguments = ["benchmarks.export", self.name, str(self.batch), str(path)]
        command = [sys.executable, "-m", *arguments]
        subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=True)


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    np.savez(path, **tensors)


def _example_input(name: str, batch: int, length: int, rng: np.random.Generator) -> NDArray[Any]:
    match name:
        case "pixel_values":
            return rng.standard_normal((batch, *IMAGE_SHAPE), dtype=np.float32)
        case "input_ids":
            return rng.integers(*TOKEN_RANGE, size=(batch, length), dtype=np.int64)
        case "words":
            return rng.integers(TOKEN_RANGE[0], size=(batch, length), dtype=np.int64)
        case "input_features":
            return rng.standard_normal((batch, *SPECTROGRAM_SHAPE), dtype=np.float32)
        case "attention_mask":
            return np.ones((batch, length), dtype=np.int64)
        case "token_type_ids":
            return np.zeros((batch, length), dtype=np.int64)
    raise ValueError(f"no example for an input named {name!r}")


_IMAGE = ("pixel_values",)
_TEXT = ("input_ids", "attention_mask")

MODELS = {
    model.name: model
    for model in (
        ReferenceModel("resnet18", "timm/resnet18.a1_in1k", _IMAGE),
        ReferenceModel("resnet50", "timm/resnet50.a1_in1k", _IMAGE),
        ReferenceModel("minilm", "Xenova/all-MiniLM-L6-v2", (*_TEXT, "token_type_ids")),
        ReferenceModel("bert-base", "google-bert/bert-base-uncased", _TEXT),
        ReferenceModel("vit-base", "google/vit-base-patch16-224", _IMAGE),
        ReferenceModel("distilgpt2", "distilbert/distilgpt2", _TEXT),
    )
}

QUANTISED_MINILM = replace(MODELS["minilm"], name="minilm-int8")

OTHER_MODELS = {
    model.name: model
    for model in (
        ReferenceModel("efficientnet-b0", None, _IMAGE),
        ReferenceModel("convnext-t", None, _IMAGE),
        ReferenceModel("swin-t", None, _IMAGE),
        ReferenceModel("unet", None, _IMAGE),
        ReferenceModel("lstm", None, ("words",)),
        ReferenceModel("whisper-tiny-encoder", "openai/whisper-tiny", ("input_features",)),
    )
}


def main() -> None:
    for model in (MODELS | OTHER_MODELS).values():
        print(model.path(), model.inputs_path())


if __name__ == "__main__":
    main()
