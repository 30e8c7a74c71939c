"""onnxruntime-web in headless Chromium, with the JavaScript of the manual."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import Error, sync_playwright

import onnxfix
from tests.helpers import FIXTURES, assert_same, parse, random_feeds, run

FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-features=Vulkan"]
PAGE = '<script type="importmap">{"imports": {"onnxruntime-web/webgpu": "/ort.webgpu.min.mjs"}}</script>'
MANUAL = re.search(r"```js\n(.*?)```", (FIXTURES.parent / "docs" / "webgpu.md").read_text("utf-8"), re.DOTALL)[1]
PREDICT = """async ([values, shape]) => {
  const { load, predict } = await import("/manual.mjs");
  return Array.from(await predict(await load("/model.onnx", { logSeverityLevel: 0 }), values, shape));
}"""

CLASSIFIER = """g (float[n, 3, 8, 8] x) => (float[n, 4] y)
<float[4, 3, 1, 1] w = {1, -2, 3, 0.5, 1, -1, 2, 0, -1, -3, 1, 1}, float[4] half = {1, 1, 0.5, 0.5},
 float step = {0.125}, int8 zero = {3}, int64 one = {1}, int64 four = {4}> {
  small = Resize<mode = "linear", antialias = 1>(x, "", half)
  codes = QuantizeLinear(small, step, zero)
  rounded = DequantizeLinear(codes, step, zero)
  features = Conv(rounded, w)
  pooled = MaxPool<kernel_shape = [4, 4]>(features)
  logits = Flatten(pooled)
  scores = LogSoftmax(logits)
  best = ArgMax<axis = 1>(scores)
  after = Add(best, one)
  neighbour = Mod(after, four)
  picked = GatherElements<axis = 1>(scores, neighbour)
  signs = Sign(logits)
  y = Sum(scores, picked, signs)
}"""
PARTS = ", ".join(f"p{n}" for n in range(12))
SHUFFLE = f"""g (float[12] x) => (float[12] y) {{
  {PARTS} = Split<num_outputs = 12>(x)
  y = Concat<axis = 0>({", ".join(reversed(PARTS.split(", ")))})
}}"""


@pytest.fixture(scope="module")
def in_browser():
    """Runs a model of one float input. Returns its first output, flat, and the log. Nothing leaves the process."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    if not (package := os.environ.get("ONNXFIX_TEST_ORT_WEB")):
        pytest.skip("needs npm's onnxruntime-web, and its folder in ONNXFIX_TEST_ORT_WEB")
    served, log = {"": PAGE, "manual.mjs": MANUAL}, []
    types = {"": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}

    def serve(route):
        name = route.request.url.rpartition("/")[2]
        kind, file = types.get(Path(name).suffix, "application/octet-stream"), Path(package, "dist", name)
        if name in served:
            route.fulfill(body=served[name], content_type=kind)
        elif file.is_file():
            route.fulfill(path=file, content_type=kind)
        else:
            route.fulfill(status=404)

    def predict(model, x):
        served["model.onnx"] = model.SerializeToString()
        log.clear()
        return np.float32(page.evaluate(PREDICT, [x.ravel().tolist(), x.shape])), "\n".join(log)

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser:
        page = browser.new_page()
        page.on("console", lambda message: log.append(message.text))
        page.route("**/*", serve)
        page.goto("http://localhost/")
        yield predict


@pytest.mark.parametrize(
    ("text", "refusal"), [(CLASSIFIER, "antialias"), (SHUFFLE, "Too many storage buffers")], ids=["classifier", "wide"]
)
def test_what_fails_in_a_browser_runs_there_once_repaired(text, refusal, in_browser):
    model = parse(text, 22)
    feeds = random_feeds(model)
    with pytest.raises(Error, match=refusal):
        in_browser(model, feeds["x"])

    result = onnxfix.repair(model, target="webgpu", verify=False)
    y, log = in_browser(result.model, feeds["x"])
    assert result.ok and "All nodes placed on [WebGpuExecutionProvider]" in log and "MemcpyToHost" not in log
    assert_same([y], [run(model, feeds)[0].ravel()], 1e-4)
