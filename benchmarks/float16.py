"""Converts trained models to float16, with onnxfix and with ONNX Runtime's converter, and runs both on WebGPU.

usage: python -m benchmarks.float16 FOLDER [magika|minilm|ppocr|t5]...

FOLDER keeps the models and their conversions. It needs an adapter, pillow and tokenizers<1, and torch and transformers
for as long as FOLDER lacks T5's export.
"""

import codecs
import contextlib
import importlib
import io
import sys
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

import onnxfix
from benchmarks.published import from_hub, from_wheel
from onnxfix.errors import RunFailure
from onnxfix.runtimes.ort.process import OrtProcess
from onnxfix.runtimes.ort.webgpu import adapters

RELEASE = "1.32.0"
MINILM, T5 = "Xenova/all-MiniLM-L6-v2", "google-t5/t5-small"
PRODUCTS = ("MatMul", "Gemm", "Conv")
# Of several kinds, from Python's standard library. Every second one is held out.
FILES = """abc.py LICENSE.txt pydoc_data/_pydoc.css venv/scripts/common/activate venv/scripts/common/Activate.ps1
email/architecture.rst venv/scripts/posix/activate.csh json/decoder.py""".split()


def export_t5(path):
    import torch
    from transformers import T5EncoderModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = T5EncoderModel.from_pretrained(T5)

        def forward(self, tokens, mask):
            return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state

    example = torch.ones(2, 8, dtype=torch.int64), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    names = {"input_names": list(axes), "output_names": ["last_hidden_state"]}
    torch.onnx.export(Encoder().eval(), example, path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)


def sentences():
    """The first 16 lines of the Zen of Python."""
    with contextlib.redirect_stdout(io.StringIO()):
        return codecs.decode(importlib.import_module("this").s, "rot13").splitlines()[2:18]


def file_feeds():
    """Magika reads a file's first and last 1,024 bytes, and pads with 256."""
    for name in FILES:
        content = list(Path(sysconfig.get_path("stdlib"), name).read_bytes().strip())
        padding = [256] * (1024 - len(content))
        yield {"bytes": np.array([content[:1024] + padding + padding + content[-1024:]], np.int32)}


def image_feeds():
    """The start of a sentence, printed in black on white."""
    for sentence in sentences()[::2]:
        image = Image.new("RGB", (320, 48), "white")
        ImageDraw.Draw(image).text((4, 6), sentence, "black", ImageFont.load_default(28))
        yield {"x": np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1}


def token_feeds(repository, names):
    """Two sentences a batch, the shorter one padded."""
    tokenizer, lines = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")), sentences()
    for pair in zip(lines[:8], lines[8:], strict=True):
        rows = [np.trim_zeros(tokenizer.encode(line).ids, "b") for line in pair]  # both models pad with token 0
        tokens = np.array([[*row, *[0] * (max(map(len, rows)) - len(row))] for row in rows], np.int64)
        yield dict(zip(names, (tokens, np.sign(tokens), np.zeros_like(tokens)), strict=False))


MODELS = {
    "magika": (partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"), file_feeds),
    "minilm": (
        partial(from_hub, MINILM, "onnx/model.onnx"),
        partial(token_feeds, MINILM, ["input_ids", "attention_mask", "token_type_ids"]),
    ),
    "ppocr": (
        partial(from_wheel, "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"),
        image_feeds,
    ),
    "t5": (export_t5, partial(token_feeds, T5, ["input_ids", "attention_mask"])),
}


def error(run, expected, where=...):
    """The largest difference, as a share of the largest output. It is NaN if an output is."""
    pairs = zip(run, expected, strict=True)
    return np.max([np.abs(got - want)[where].max() / np.abs(want[where]).max() for got, want in pairs])


def errors(runner, path, feeds, expected):
    def worst(found):
        return f"{np.max(found[::2]):.2%} given, {np.max(found[1::2]):.2%} held out"

    try:
        runs = runner.run(path, feeds, adapters.WEBGPU)
    except RunFailure as failure:
        return f"does not load ({failure})"
    if failure := next((run for run in runs if isinstance(run, RunFailure)), None):
        return f"does not run ({failure})"
    text = f"error {worst(list(map(error, runs, expected)))}"
    if masks := [feed["attention_mask"] == 1 for feed in feeds if "attention_mask" in feed]:
        text += f" (without the padding's outputs: {worst(list(map(error, runs, expected, masks)))})"
    return text


def products(path):
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path))).graph
    nodes = [node for node in graph.all_nodes() if node.op_type in PRODUCTS]
    halves = sum(ir.DataType.FLOAT16 in (value.dtype for value in node.inputs if value) for node in nodes)
    return f"{halves} of {len(nodes)} products in float16 ({halves / len(nodes):.0%})"


def rounded_in_part(path, *, weights_only):
    """The float32 model with only its products in float16, or with only their weights rounded."""
    model = ir.load(path)
    for index, node in enumerate([node for node in model.graph if node.op_type in PRODUCTS]):

        def cast(value, dtype, name, node=node, index=index):
            new = ir.node("Cast", [value], {"to": dtype}, outputs=[ir.Value(name=f"{name}_{index}")])
            model.graph.insert_before(node, new)
            return new.outputs[0]

        for position, value in enumerate(node.inputs):
            if not weights_only:
                node.replace_input_with(position, cast(value, ir.DataType.FLOAT16, f"half_{position}"))
            elif (tensor := ir.convenience.get_const_tensor(value)) is not None:
                rounded = ir.tensor(tensor.numpy().astype(np.float16).astype(np.float32))
                weight = ir.Value(name=f"rounded_{position}_{index}", const_value=rounded)
                model.graph.register_initializer(weight)
                node.replace_input_with(position, weight)
        if not weights_only:
            half = ir.Node(
                "", node.op_type, node.inputs, node.attributes.values(), outputs=[ir.Value(name=f"y_{index}")]
            )
            model.graph.insert_before(node, half)
            node.outputs[0].replace_all_uses_with(cast(half.outputs[0], ir.DataType.FLOAT, "float"))
            model.graph.remove(node, safe=True)
    return model


def measure(runner, folder, name):
    fetch, make_feeds = MODELS[name]
    original, theirs, ours = (folder / f"{name}{suffix}.onnx" for suffix in ("", ".ort", ".onnxfix"))
    if not original.exists():
        fetch(original)
    feeds = list(make_feeds())
    expected = runner.run(original, feeds, level="none")

    def show(tool, path, *more):
        size = f"size {path.stat().st_size / original.stat().st_size:.1%}"
        facts = errors(runner, path, feeds, expected), size, products(path), *more
        print(f"{name}, {tool}: {'; '.join(facts)}", flush=True)

    onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=True), theirs)
    show("ONNX Runtime's converter", theirs)
    result = onnxfix.repair(original, f"webgpu@{RELEASE}", float16=True, inputs=feeds[::2], prove=True)
    # A result that verification has refused is measured too.
    ir.save(result.model, ours)
    show("onnxfix", ours, f"exit code {result.exit_code}", result.verification.summary)
    # What the model allows, whatever the converter.
    for what, weights_only in ("only the products in float16", False), ("only their weights rounded", True):
        ir.save(rounded_in_part(original, weights_only=weights_only), part := folder / f"{name}.part.onnx")
        print(f"{name}, {what}: {errors(runner, part, feeds, expected)}", flush=True)


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with OrtProcess(adapters.install(RELEASE, print)) as runner:
        for name in names or MODELS:
            measure(runner, Path(folder), name)


if __name__ == "__main__":
    main(*sys.argv[1:])
