"""The manual's examples run, its specs are valid, and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hetero
from hetero.modules import Blueprint
from hetero.spec import parse_spec
from tests import forking

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.parent == ROOT else pytest.mark.slow)
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_python_examples_run(page, ray_cluster, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    pipelines = [each for each in namespace.values() if isinstance(each, hetero.Pipeline)]
    assert all(pipeline.state == "closed" for pipeline in pipelines)


@pytest.mark.parametrize(
    "spec",
    ids=lambda spec: spec.partition("\n")[0],
    argvalues=[each for page in PAGES for each in blocks(page, "yaml") if "\nmodules:" in each],
)
def test_specs_are_valid(spec):
    assert Blueprint(parse_spec(spec.encode())).check() is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.slow
def test_getting_started_trains_a_classifier(tmp_path):
    page = ROOT / "docs/getting-started.md"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "classifier.yaml").write_text(blocks(page, "yaml")[0])
    for command in next(each for each in blocks(page, "sh") if "hetero train" in each).splitlines():
        line = [sys.executable, "-m", *shlex.split(command)]
        subprocess.run(line, cwd=tmp_path, env=os.environ | forking.COMMANDS, check=True)
    logits = json.loads((tmp_path / "logits.json").read_text())["outputs"]["logits"]
    rows = (ROOT / "examples/digits.csv").read_text().splitlines()[1:]
    right = [row.index(max(row)) == int(line[-1]) for row, line in zip(logits, rows, strict=True)]
    assert sum(right) / len(right) > 0.9
