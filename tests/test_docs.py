"""The docs hold: their examples run, their links lead somewhere, and their tables are the code's."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = runpy.run_path(str(ROOT / "scripts/run_manual.py"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/*/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in MANUAL["PAGES"] if p.stem != "glossary"], ids=lambda p: p.stem)
def test_the_examples_that_need_nothing_run(page, tmp_path):
    assert MANUAL["script_of"](page, tmp_path, ())
    MANUAL["run_page"](page, tmp_path)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            file = page.parent / target if target else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.relative_to(ROOT)}: {target}#{anchor}")
    assert broken == []


def test_every_page_that_the_code_names_is_there():
    sources = [*ROOT.glob("gcu_zoo/**/*.py"), *ROOT.glob("scripts/*.py"), *ROOT.glob("configs/**/*.yaml")]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.slow
def test_the_reference_tables_are_what_the_code_gives():
    for name, page in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        written = (ROOT / "docs/reference" / name).read_text(encoding="utf-8")
        assert written == page, "run scripts/write_reference.py"
