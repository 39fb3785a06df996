import re

import pytest

from tests.support import ROOT
from tests.support.manual import PAGES


def links(page):
    return re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", (ROOT / page).read_text()))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {name for name, _ in links("README.md")} == {"README.md"}
