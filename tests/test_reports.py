import json
import shutil
from pathlib import Path

import jsonschema
import pytest
from playwright.sync_api import sync_playwright

import onnxfix.report
from onnxfix.report import as_json
from tests.helpers import FIXTURES, parse, saved

SCHEMA = json.loads(Path(onnxfix.report.__file__).with_name("schema.json").read_text())
GPT = FIXTURES / "networks" / "gpt.onnx"
HOSTILE = "<img src=x onerror=document.title=1>[bold red]\x1b[2J\n::error::\u202e%"


@pytest.fixture
def hostile(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { a = MemcpyToHost(x) y = acme.Magic(a) }", acme=1)
    model.graph.node[0].name = model.graph.node[1].op_type = HOSTILE
    return saved(model, tmp_path / "zoo" / "a,b.onnx")


def test_every_commands_json_fits_the_schema_and_reads_back(cli, tmp_path, hostile):
    wrong = saved(parse("g (float[2, 3] x) => (float[2, 3] y) { y = Abs(x) }"), tmp_path / "zoo" / "abs.onnx")
    (tmp_path / "zoo" / "empty.onnx").touch()
    for arguments in (
        ["repair", GPT, tmp_path / "out.onnx"],
        ["verify", FIXTURES / "cases" / "ir_version_too_new.onnx", wrong],
        ["check", GPT, hostile],
        ["batch", tmp_path / "zoo", tmp_path / "out", "--jobs", 1],
    ):
        code, out, _ = cli(*arguments, "--format", "json")
        document = json.loads(out, parse_constant=pytest.fail)
        jsonschema.validate(document, SCHEMA)
        assert (document["exit_code"], document["ok"]) == (code, code == 0)
        for model in document.get("models", [document]):
            assert model.keys() == {*SCHEMA["$defs"]["header"]["required"], *SCHEMA["$defs"]["model"]["properties"]}
            assert as_json.of_one(as_json.to_report(model)) == model


def test_a_report_of_format_1_opens_whole():
    stored = json.loads((FIXTURES / "formats" / "report-1.json").read_text())
    jsonschema.validate(stored, SCHEMA)
    reread = as_json.of_one(as_json.to_report(stored))
    assert (reread.pop("copies_before"), reread.pop("copies_after")) == ([], [])
    for finding in reread["fixed"]:
        assert finding["fix"].pop("caveat") is finding["fix"].pop("unfused") is None  # newer, as are the next two
    assert reread["verification"].pop("worth") is None and reread["verification"].pop("given_inputs") == 0
    assert reread["verification"].pop("untried") == reread["verification"].pop("ranges") == []
    devices, verification = reread["verification"].pop("devices"), stored["verification"]
    assert [device["after"] for device in devices] == [*filter(None, [verification["cuda_after"]])]
    assert {(claim.pop("provider"), claim.pop("result")) for claim in reread["verification"]["claims"]} == {(None, "")}
    assert reread | {"onnxfix": stored["onnxfix"]} == stored


def test_an_older_report_keeps_its_placement():
    stored = json.loads((FIXTURES / "formats" / "report-1.json").read_text())
    profiles = {
        "cuda_before": {"stranded": {"ScatterND": 4}, "copies": 8, "latency_ms": 750.0},
        "cuda_after": {"stranded": {}, "copies": 0, "latency_ms": 7.1},
    }
    stored["verification"] |= profiles
    assert profiles.items() <= as_json.of_one(as_json.to_report(stored))["verification"].items()


def test_names_stay_plain_text_in_the_terminal_and_whole_in_json(cli, hostile, monkeypatch):
    assert json.loads(cli("check", hostile, "--format", "json").out)["models"][0]["remaining"][1]["where"] == [HOSTILE]
    monkeypatch.setenv("FORCE_COLOR", "1")
    out = cli("check", hostile).out
    assert "[bold red]\\x1b[2J\\n::error::\\u202e" in out and "\x1b[2J" not in out and "\u202e" not in out


def test_github_annotations_cannot_be_forged(cli, hostile):
    code, out, _ = cli("check", hostile, GPT, "--format", "github")
    lines = out.splitlines()
    assert code == 1 and all(
        line.startswith(("::error file=", "::warning file=", "::notice file=", "onnxfix: ")) for line in lines
    )
    assert "a%2Cb.onnx,title=onnxfix%3A unknown-operator::" in lines[0] and "%25" in lines[0]
    assert any(line.startswith("::warning") and "ScatterND" in line and "%0Arepair: " in line for line in lines)


@pytest.fixture
def browser_page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page()


def test_the_page_in_a_browser(cli, tmp_path, hostile, browser_page):
    shutil.copy(GPT, tmp_path / "zoo")
    shutil.copy(FIXTURES / "networks" / "bert.onnx", tmp_path / "zoo")
    cli("batch", tmp_path / "zoo", tmp_path / "out", "--report", tmp_path / "report.html")
    page, requests = browser_page, []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())

    def models():
        return page.locator("#matrix tbody td:first-child").all_inner_texts()

    assert len(requests) == 1 and page.title() == "onnxfix: 3 models" and not page.locator("img").count()
    assert models() == ["a,b.onnx", "bert.onnx", "gpt.onnx"]
    assert page.locator("#matrix tbody tr").nth(2).get_by_title("6 nodes on the CPU → ok").inner_text() == "6→✓"
    heading = page.get_by_role("button", name="cuda 1.16-1.17")
    heading.click()
    assert models() == ["bert.onnx", "gpt.onnx", "a,b.onnx"]
    heading.click()
    assert models() == ["a,b.onnx", "gpt.onnx", "bert.onnx"]

    page.get_by_role("link", name="gpt.onnx").click()
    details = page.locator("details[open]")
    assert "outputs match on the CPU" in details.inner_text()
    drawings = details.locator("article", has_text="IsNaN").locator("svg")
    assert [svg.locator("text").all_text_contents() for svg in drawings.all()] == [["IsNaN"], ["Equal", "Not"]]
    assert "<img src=x" in page.locator("#model-1").text_content()


def test_a_repair_that_ranks_nan_differently_says_so(cli, tmp_path):
    model = saved(parse("g (float[2, 4] x) => (float[2, 4] y) { y = Hardmax (x) }"), tmp_path / "m.onnx")
    said = {form: cli("check", model, "--target", "cuda@1.17", "--format", form).out for form in ("text", "json")}
    jsonschema.validate(document := json.loads(said["json"]), SCHEMA)
    (finding,) = document["models"][0]["remaining"]
    assert "NaN" in finding["fix"]["caveat"] and finding["fix"]["caveat"] in said["text"]
