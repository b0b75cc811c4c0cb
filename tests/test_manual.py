"""The manual's links lead somewhere, and the files that it names exist."""

import re

import pytest

from benchmarks.servers import ROOT

PAGES = [str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(name):
    page = ROOT / name
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_each_module_that_a_developers_page_names_exists(name):
    folders = ["bentobelt", "adaptive_batching", "runners", "tests"]
    files = ["/service.py", *(str(file) for folder in folders for file in (ROOT / folder).rglob("*.py"))]
    named = re.findall(r"`([a-z_0-9/]+\.py)`", prose(ROOT / name))
    assert named
    assert not [module for module in named if not any(file.endswith(f"/{module}") for file in files)]
