"""`make demo` and `make docs`, as the README gives them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import reconvene
import reconvene.dask
import reconvene.testing
from tests.support import ROOT, need
from tests.support.manual import PAGES, assert_shows, blocks

pytestmark = pytest.mark.slow


@pytest.fixture
def make(launch, tmp_path):
    """Makes a target in this environment, and installs nothing."""
    need("make")
    installed = [f"--assume-old={sys.prefix}/{stamp}" for stamp in (".run", ".docs")]
    settings = [f"VENV={sys.prefix}", f"BUILD={tmp_path}/build", *installed]
    return lambda target, root=ROOT: launch("--silent", "-C", root, *settings, target, launcher=["make"])


def test_the_demo_shows_what_the_readme_does_and_ends_by_pointing_to_its_timeline(make):
    job = make("demo").ends_with(0)
    assert_shows(*blocks("README.md", "console"), job.out + job.err)
    page = Path(job.out.splitlines()[-1].partition("open file://")[2]).read_text()
    assert "elastic_lm.py" in page and "was killed by SIGKILL" in page


def test_the_site_has_every_page_every_public_name_and_a_search(make, tmp_path):
    make("docs").ends_with(0)
    site = tmp_path / "build/docs"
    sidebar = re.findall(r'class="toctree-l1"><a [^>]*href="(.+?)\.html"', (site / "index.html").read_text())
    assert {f"{page}.md" for page in ["README", *sidebar]} == set(PAGES)
    api = (site / "docs/reference/api.html").read_text()
    modules = [reconvene, reconvene.dask, reconvene.testing]
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert [name for name in names if f'id="{name}"' not in api] == []
    assert "preemption" in (site / "searchindex.js").read_text()


def test_a_broken_link_fails_the_site(make, write, tmp_path):
    broken = ["missing.md", "docs/page.md#missing", "examples/missing.py"]
    links = " ".join(f"[link]({target})" for target in broken)
    write("copy/README.md", f"# Title\n\n{links}\n\n## Manual\n\n| Pages | [Page](docs/page.md) |\n")
    write("copy/docs/page.md", "# Page\n")
    for name in ("Makefile", "docs/conf.py"):
        shutil.copy(ROOT / name, tmp_path / "copy" / name)
    job = make("docs", tmp_path / "copy").ends_with(2)
    assert len(re.findall(r"README.md.*WARNING.*missing", job.err)) == len(broken)
