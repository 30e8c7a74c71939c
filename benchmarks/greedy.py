"""Decodes greedily with a model from onnxruntime-genai's builder. It runs in any release, and needs only NumPy.

Reads a request as JSON from standard input, and prints the tokens and the time that a step takes.
"""

import json
import sys
import time

import numpy as np
import onnxruntime as ort


def decode(session, prompt, count, head_size):
    """The tokens, and for each its logit's lead over the runner-up and the seconds that it took."""
    pasts = [info for info in session.get_inputs() if info.name.startswith("past_key_values")]
    dtype = np.float16 if pasts[0].type == "tensor(float16)" else np.float32
    cache = {info.name: np.zeros((1, info.shape[1], 0, head_size), dtype) for info in pasts}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    tokens, leads, seconds = [], [], []
    while len(tokens) < count:
        new, total = tokens[-1:] or prompt, len(prompt) + len(tokens)
        text = {"input_ids": [new], "attention_mask": [[1] * total], "position_ids": [range(total - len(new), total)]}
        feed = {info.name: np.array(text[info.name], np.int64) for info in session.get_inputs() if info.name in text}
        started = time.perf_counter()
        logits, *presents = session.run(outputs, feed | cache)
        seconds.append(time.perf_counter() - started)
        cache = dict(zip(cache, presents, strict=True))
        tokens.append(int(logits[0, -1].argmax()))
        leads.append(float(np.ptp(np.partition(logits[0, -1], -2)[-2:])))
    return tokens, leads, seconds


def main():
    request = json.load(sys.stdin)
    session = ort.InferenceSession(request["model"], providers=["CPUExecutionProvider"])
    runs = [decode(session, prompt, request["count"], request["head_size"]) for prompt in request["prompts"]]
    tokens, leads, seconds = zip(*runs, strict=True)
    json.dump({"tokens": tokens, "leads": leads, "seconds": float(np.median(seconds))}, sys.stdout)


if __name__ == "__main__":
    main()
