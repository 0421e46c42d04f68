"""The reference of settings is complete and current, and the pages' links lead somewhere."""

import re

import pytest

from docs import make_reference
from pipeline.config.keys import KEYS
from pipeline.spec.base import Frozen
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


class HalfDescribed(Frozen, frozen=True):
    described: str = "#"  # Has a description.
    # A comment above a field is a note for whoever reads the source.
    bare: str = "# nor is this one"


def test_the_page_is_current():
    assert make_reference.PAGE.read_text(encoding="utf-8") == make_reference.page(), "Run `make docs`."


def test_the_page_has_every_setting_once():
    assert re.findall(r"^\| `(.+?)` \|", make_reference.page(), re.MULTILINE) == list(KEYS)


def test_a_setting_without_a_description_is_named():
    with pytest.raises(ValueError, match=r"^section\.bare has no description"):
        make_reference.descriptions(HalfDescribed, "section.")


def test_a_ceiling_is_given_exactly():
    assert f"from 0 up to {2**63 - 1:,} |" in make_reference.page()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page for page in ROOT.glob("docs/**/*.md") if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_pages_name_only_settings_that_exist():
    sections = "|".join({key.partition(".")[0] for key in KEYS if "." in key})
    setting = re.compile(rf"(?<![\w./-])(?:{sections})\.\w+")
    named = {name for page in PAGES for name in setting.findall(page.read_text(encoding="utf-8"))}
    files = {name for name in named if re.search(r"\.(md|sh|py|txt|yaml|jsonl?|safetensors)$", name)}
    assert len(named) > 100
    assert named - files - set(KEYS) == set()


def test_the_source_cites_only_pages_that_exist():
    files = [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("conf/**/*.yaml")]
    # The other two folders are upstream's.
    citation = re.compile(r"docs/(?!source/|introduction/)[\w/-]+\.(?:md|png)")
    cited = {page for file in files for page in citation.findall(file.read_text(encoding="utf-8"))}
    assert cited
    assert {page for page in cited if not (ROOT / page).exists()} == set()
