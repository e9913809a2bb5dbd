"""The docs and the help say what the code declares."""

import re
import runpy

import pytest
from driving import ROOT

from sweepgrad.config.names import DECLARED
from sweepgrad.diagnosis.checks import CHECKS

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")])


def test_each_generated_table_stands_once_and_is_up_to_date():
    tables = runpy.run_path(str(ROOT / "docs" / "tables.py"))
    texts = {page.name: page.read_text() for page in PAGES}
    assert sorted(block[1] for text in texts.values() for block in tables["BLOCK"].findall(text)) == sorted(
        tables["TABLES"]
    )
    assert [name for name, text in texts.items() if tables["filled"](text) != text] == [], "Run: ./run docs"


def test_the_help_has_a_row_for_every_key(run):
    rows = re.findall(r"^  ([a-z_.]+)[ =]", run("--help")[1], re.MULTILINE)
    assert set(DECLARED) <= set(rows)


def test_the_method_page_lists_every_check_in_order():
    page = (ROOT / "docs" / "verdicts.md").read_text().partition("| check |")[2]
    assert re.findall(r"^\| `(\w+)`", page, re.MULTILINE)[: len(CHECKS)] == list(CHECKS)


def test_the_architecture_page_names_all_that_lies_at_the_top_of_the_package():
    tree = (ROOT / "docs" / "architecture.md").read_text()
    names = [
        f"{path.name}/" if path.is_dir() else path.name
        for path in ROOT.glob("sweepgrad/[a-z]*")
        if path.suffix != ".typed"
    ]
    assert [name for name in names if f"`{name}`" not in tree] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_each_page_that_the_source_names_exists():
    files = [path for folder in ("sweepgrad", "examples", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
