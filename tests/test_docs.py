"""Runs the examples of the README and of each page of the docs, and follows their links.

A page's blocks run in order in one folder, which starts with the tiny study already run. A block
whose first line is `# NAME.ext` is written to that file. One after `<!-- not run -->` is skipped.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import oodlake
from tests.studies import write_images, write_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = write_study(tmp_path_factory.mktemp("docs"))
    oodlake.run(study)
    write_images(study.parent / "photos/known/n01440764", 4, 4, labelled=False)
    write_images(study.parent / "photos/novel", 4, 5, labelled=False)
    return study.parent


@each_page
def test_the_examples_run(page, finished_study, tmp_path, monkeypatch, cli):
    shutil.copytree(finished_study, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    oodlake.run("study.toml")  # the copy's results now name the copy's store and images
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "net", raising=False)
    namespace = {"__name__": "example"}
    monkeypatch.setitem(sys.modules, "example", type(sys)("example"))
    for skipped, language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# ([\w/.-]+\.\w+)\n", code):
            Path(file[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file[1]).write_text(code[file.end() :])
        elif language == "python":
            program = compile(code, f"{page.name} (example)", "exec")
            if not skipped:
                exec(program, namespace)
        elif language == "sh" and not skipped:
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line, cli)


def run_line(line, cli):
    words = shlex.split(line, comments=True)
    if words[:1] == ["oodlake"] and not set(line) & set("|>$*&"):  # spares a start-up
        done = cli(*words[1:])
        assert done.status == 0, f"{line}\n{done.out}{done.err}"
    else:
        subprocess.run(line, shell=True, check=True)


def test_the_table_of_detectors_is_what_they_declare(cli):
    assert cli("detectors", "--format", "markdown").out in (ROOT / "docs/detectors.md").read_text()
    assert "k = 50 (auto: 50, 100," in cli("detectors", "knn").out


@each_page
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
