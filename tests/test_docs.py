"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import pytest
from jobs import ROOT, python_on, succeeded

from hpcparallel.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_order_on_two_ranks(page, tmp_path):
    """Blocks marked py, not python, need what a test lacks, such as a GPU."""
    (tmp_path / "job.py").write_text("\n".join(blocks(page, "python")))
    succeeded(python_on(2, "job.py", cwd=tmp_path, timeout=120))


def test_the_plan_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^hpcparallel (plan .*)", text, re.MULTILINE)
    assert {main(shlex.split(command, comments=True)) for command in commands} == {0}


def test_links_and_paths_exist():
    for page in PAGES:
        text = page.read_text()
        links = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text)]
        paths = [ROOT / path for path in re.findall(r"(?<![\w/])((?:scripts|slurm|tests)/[\w./-]*\w)", text)]
        modules = re.findall(
            r"`((?:comm|datasets|device|fusion|layout|pipeline|split|storage|tensor)/[\w./]*)`", text
        )
        paths += [ROOT / "hpcparallel" / module for module in modules]
        assert [path for path in links + paths if not path.exists()] == [], page.name
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
