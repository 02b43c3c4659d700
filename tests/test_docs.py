"""The manual's commands, examples and links. Those that start Ray run beside the jobs' tests."""

import re
import shlex
from pathlib import Path

import pytest
import typer

import pipeline
from jobs import cli
from jobs.shell import build_app
from pipeline.demo import WEIGHTS
from pipeline.scenes import write_scenes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [text for kind, text in found if re.fullmatch(language, kind)]


def commands(page):
    lines = "".join(blocks(page)).replace("\\\n", "").splitlines()
    ours = (line for line in lines if re.match(r"(\.venv/bin/)?rayrcnn ", line))
    return [shlex.split(line, comments=True)[1:] for line in ours]


@pytest.fixture(scope="module")
def rayrcnn():
    return typer.main.get_command(build_app(*cli.COMMANDS))


@pytest.mark.parametrize(
    "words", [words for page in PAGES for words in commands(page)], ids=" ".join
)
def test_every_command_parses(rayrcnn, words):
    name, *arguments = words
    assert arguments[0] in rayrcnn.commands[name].make_context(name, arguments).params.values()


def test_examples_run(rayrcnn, no_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes("scenes", {"train": 2, "val": 4})
    pipeline.detect("scenes/images/val", "out", weights=WEIGHTS)
    for words in commands(ROOT / "docs/results.md"):
        rayrcnn.main(words, standalone_mode=False)
    for page in ("results", "models", "datasets"):
        for example in blocks(ROOT / f"docs/{page}.md", "python"):
            exec(example.replace('"train": 600, "val": 100', '"train": 2, "val": 4'), {})
    for made in ("report.html", "results.json", "labelled/data.yaml", "boxes.csv", "found.png"):
        assert Path(made).stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
