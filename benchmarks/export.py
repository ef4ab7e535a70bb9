"""Writes one model as a single ONNX file: `python -m benchmarks.export NAME BATCH FILE`."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks import networks
from benchmarks.models import MODELS, OTHER_MODELS, QUANTISED_MINILM, ReferenceModel

OPSET = 20
PUBLISHED_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}


class OneOutput(torch.nn.Module):
    """Gives a Transformers model positional inputs and one tensor as its result."""

    def __init__(self, model: torch.nn.Module, input_names: tuple[str, ...], output: str) -> None:
        super().__init__()
        self.model = model
        self.input_names = input_names
        self.output = output

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        outputs = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        result: torch.Tensor = outputs[self.output]
        return result


def load(model: ReferenceModel) -> tuple[torch.nn.Module, str]:
    """The PyTorch module and the name of its output."""
    if model.hub_id is None:
        return networks.build(model.name), "logits"
    if model.name == "whisper-tiny-encoder":
        encoder = transformers.AutoModel.from_pretrained(model.hub_id).encoder
        return OneOutput(encoder, model.input_names, "last_hidden_state"), "last_hidden_state"
    if model.hub_id.startswith("timm/"):
        return timm.create_model(f"hf_hub:{model.hub_id}", pretrained=True), "logits"
    loader, options, output = {
        "bert-base": (transformers.AutoModel, {"add_pooling_layer": False}, "last_hidden_state"),
        "vit-base": (transformers.AutoModelForImageClassification, {}, "logits"),
        "distilgpt2": (transformers.AutoModelForCausalLM, {"use_cache": False}, "logits"),
    }[model.name]
    module = loader.from_pretrained(model.hub_id, attn_implementation="eager", **options)
    return OneOutput(module, model.input_names, output), output


def export(model: ReferenceModel, path: Path) -> None:
    module, output = load(model)
    torch.onnx.export(
        module.eval(),
        tuple(torch.from_numpy(array) for array in model.inputs().values()),
        path,
        input_names=model.input_names,
        output_names=[output],
        opset_version=OPSET,
        dynamo=True,
        external_data=False,
        verbose=False,
    )


def main() -> None:
    known = MODELS | OTHER_MODELS | {QUANTISED_MINILM.name: QUANTISED_MINILM}
    model = replace(known[sys.argv[1]], batch=int(sys.argv[2]))
    path = Path(sys.argv[3])
    if model.name in PUBLISHED_FILES:
        shutil.copyfile(hf_hub_download(model.hub_id, PUBLISHED_FILES[model.name]), path)
    else:
        export(model, path)


if __name__ == "__main__":
    main()
