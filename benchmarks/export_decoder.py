"""Writes distilgpt2 with a key-value cache: `python -m benchmarks.export_decoder FILE`."""

import sys

import torch
import transformers

from benchmarks.decoder import CACHE_NAMES, HEAD_SIZE, HEADS, HUB_ID
from benchmarks.export import OPSET


class WithCache(torch.nn.Module):
    """Takes and gives each layer's keys and values as tensors of their own."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(HUB_ID, attn_implementation="eager")
    past = [torch.zeros(1, HEADS, 5, HEAD_SIZE) for _ in CACHE_NAMES]
    torch.onnx.export(
        WithCache(model).eval(),
        (torch.ones(1, 3, dtype=torch.int64), torch.ones(1, 8, dtype=torch.int64), past),
        sys.argv[1],
        input_names=["input_ids", "attention_mask", *(f"past.{x}" for x in CACHE_NAMES)],
        output_names=["logits", *(f"present.{x}" for x in CACHE_NAMES)],
        dynamic_shapes=({1: "new"}, {1: "total"}, [{2: "past"} for _ in past]),
        opset_version=OPSET,
        dynamo=True,
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    main()
