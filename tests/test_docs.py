import re
import runpy
import shlex

import pytest

from onnxfix.passes import built_in
from tests.helpers import FIXTURES

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", FIXTURES / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_generated_pages_are_current():
    for page, render in runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"].items():
        assert page.read_text(encoding="utf-8") == render(), "run python docs/generate.py"


def test_the_readme_shows_real_output(cli, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command, model, out = shlex.split(re.search(r"bin/onnxfix (.*)", readme)[1])
    monkeypatch.chdir(tmp_path)
    printed = cli(command, ROOT / model, out).out
    for shown in re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1].split("..."):
        assert " ".join(shown.split()) in " ".join(printed.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """MkDocs checks the anchors too, but only within the manual."""
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_pass_says_when_it_fires_and_why():
    assert not [found.name for found in built_in().passes if "\n\n" not in found.doc], "add a second paragraph"
