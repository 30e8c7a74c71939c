"""The child process that holds ONNX's reference implementation, which may hang or exhaust the memory."""

from typing import Any

import onnx.reference

from onnxfix.runtimes import channel


def evaluate(model: str, feeds: list[dict[str, Any]]) -> list[Any]:
    """For each feed, the outputs or the error message."""
    evaluator, results = onnx.reference.ReferenceEvaluator(onnx.load(model)), list[Any]()
    for feed in feeds:
        try:
            results.append(evaluator.run(None, feed))
        except Exception as error:
            results.append(str(error) or repr(error))
    return results


if __name__ == "__main__":
    channel.serve(evaluate)
