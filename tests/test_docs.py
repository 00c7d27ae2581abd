"""Runs each page's Python examples, in order, as one program."""

import re

import pytest
from conftest import ROOT

from experiments.pages import examples

PAGES = {
    path.name: examples(path)
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.long
@pytest.mark.parametrize("page", [name for name in PAGES if PAGES[name]])
def test_examples_run_and_converge(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in PAGES[page]:
        exec(compile(example, page, "exec"), names)
    assert "fk" in names
    for value in names.values():
        assert not isinstance(value, names["fk"].Solution) or value.converged, value


def test_links_lead_somewhere():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8")):
            assert (path.parent / link).exists(), f"{path.name}: {link}"
