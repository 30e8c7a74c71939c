"""Exports one small Llama with random weights at opsets 18 and 23. It needs torch, transformers and onnxscript.

usage: python -m benchmarks.llama_export FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

CONFIG = LlamaConfig(
    vocab_size=1000,
    hidden_size=512,
    intermediate_size=1376,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    use_cache=False,
)


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.llama = LlamaForCausalLM(CONFIG)

    def forward(self, tokens):
        return self.llama(tokens).logits


if __name__ == "__main__":
    torch.manual_seed(0)
    model, example = Logits().eval(), torch.zeros(2, 16, dtype=torch.int64)
    shapes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    for opset in (18, 23):
        path = Path(sys.argv[1]) / f"llama{opset}.onnx"
        torch.onnx.export(model, (example,), path, opset_version=opset, dynamic_shapes=shapes)
