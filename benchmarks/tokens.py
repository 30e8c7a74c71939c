"""Repairs a language model for old releases, and checks that they generate the tokens of the original in the newest.

usage: python -m benchmarks.tokens MODEL [--release 1.20.2]... [--prompt 1,2,3]... [--count N] [--allow-lossy]

MODEL is what onnxruntime-genai's builder writes, with its genai_config.json beside it:

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm -p int4 -e cpu

Decoding is greedy, on the CPU provider, and goes on beyond an end of text.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx

import onnxfix
from onnxfix.runtimes.ort.tables import VERSIONS, table
from onnxfix.runtimes.ort.wheels import install_release

OLD_RELEASES = ["1.17.1", "1.20.2"]
PROMPTS = [  # in SmolLM2's vocabulary and chat template
    [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198],  # What is the capital of France?
    [1, 4093, 198, 9825, 429, 582, 288, 7522, 30, 2, 198, 1, 520, 9531, 198],  # Count from one to twenty.
    [1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198],  # Why is the sky blue?
]


def generate(model, version, request):
    environment = install_release(version, print)
    done = subprocess.run(
        [environment.python, Path(__file__).with_name("greedy.py")],
        input=json.dumps({"model": str(model), **request}),
        stdout=subprocess.PIPE,
        env=os.environ | environment.variables,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def describe(model, generated):
    types = [node.op_type for node in onnx.load(model, load_external_data=False).graph.node]
    fused = ", ".join(f"{types.count(op_type)} {op_type}" for op_type in ("GroupQueryAttention", "MatMulNBits"))
    return f"{fused}; {generated['seconds'] * 1000:.1f} ms a token"


def agreement(tokens, expected):
    """How many tokens come before the first that differs."""
    return next((at for at, (a, b) in enumerate(zip(tokens, expected, strict=True)) if a != b), len(expected))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--release", action="append")
    parser.add_argument("--prompt", action="append", type=lambda ids: [int(token) for token in ids.split(",")])
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--allow-lossy", action="store_true")
    args = parser.parse_args()
    config = json.loads(args.model.with_name("genai_config.json").read_text())["model"]["decoder"]
    request = {"prompts": args.prompt or PROMPTS, "count": args.count, "head_size": config["head_size"]}

    newest = table(VERSIONS[-1]).version
    original = generate(args.model, newest, request)
    print(f"original in {newest}: {describe(args.model, original)}")
    all_agree = True
    for version in args.release or OLD_RELEASES:
        result = onnxfix.repair(args.model, target=f"cpu@{version}", verify=False, allow_lossy=args.allow_lossy)
        if not result.ok:
            print(f"cpu@{version}: not repaired:", *(f"{f.message}: {f.reason}" for f in result.remaining), sep="\n  ")
            all_agree = False
            continue
        with tempfile.TemporaryDirectory() as folder:
            saved = result.save(Path(folder) / "model.onnx")
            generated = generate(saved, version, request)
            agreeing = list(map(agreement, generated["tokens"], original["tokens"]))
            print(f"cpu@{version}: {agreeing} of {args.count} tokens agree; {describe(saved, generated)}")
        for number, (at, leads) in enumerate(zip(agreeing, original["leads"], strict=True), 1):
            if at < args.count:
                print(f"  prompt {number} departs where the original's best logit leads by {leads[at]:.3f}")
        all_agree &= min(agreeing) == args.count
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
