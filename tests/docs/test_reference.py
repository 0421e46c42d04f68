"""The reference of settings is complete and current, and the pages' links lead somewhere."""

import re

import pytest

from docs import make_reference
from pipeline.config.keys import KEYS
from pipeline.spec.base import Frozen
from tests.conftest import ROOT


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
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
