import re
import runpy
import shlex

import pytest

from onnxfix.passes import built_in
from tests.helpers import FIXTURES

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", FIXTURES / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_generated_pages_are_current():
    for page, render in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert page.read_text(encoding="utf-8") == render(), "run python docs/generate.py"


def test_the_readme_shows_real_output(cli, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command, model, out = shlex.split(re.search(r"bin/onnxfix (.*)", readme)[1])
    monkeypatch.chdir(tmp_path)
    printed = cli(command, ROOT / model, out).out
    shown = re.search(r"```text\n(.*?)\nverified", readme, re.DOTALL)[1]  # the rest depends on the machine
    assert " ".join(shown.split()) in " ".join(printed.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.parent.name != "docs" or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")


def test_every_pass_says_when_it_fires_and_why():
    assert not [found.name for found in built_in().passes if "\n\n" not in found.doc], "add a second paragraph"
