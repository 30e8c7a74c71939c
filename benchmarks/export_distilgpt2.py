"""Exports distilgpt2 with its cache, by both of PyTorch's exporters. It needs torch, transformers and onnxscript.

usage: python benchmarks/export_distilgpt2.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

LAYERS, HEADS, HEAD_SIZE = 6, 12, 64


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens, mask, past):
        cache = DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(tokens, attention_mask=mask, past_key_values=cache)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), Step().eval()
    past = [torch.zeros(2, HEADS, 5, HEAD_SIZE) for _ in range(2 * LAYERS)]
    example = torch.zeros(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), past
    axes = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {f"past_{index}": {0: "batch", 2: "past"} for index in range(len(past))}
    names = {"input_names": list(axes)}
    torch.onnx.export(model, example, folder / "torchscript.onnx", dynamo=False, dynamic_axes=axes, **names)
    tokens, mask, *caches = (dict.fromkeys(given, torch.export.Dim.DYNAMIC) for given in axes.values())
    torch.onnx.export(model, example, folder / "dynamo.onnx", dynamic_shapes=(tokens, mask, caches), **names)
