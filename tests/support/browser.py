"""Headless Chromium on a namespace host, so that it can reach nothing else."""

import contextlib
import json
import shlex
import shutil

from playwright.sync_api import sync_playwright

from tests.support import DEADLINE, need
from tests.support.jobs import COMMAND


def dashboard_of(launch, **options):
    """The address that `reconvene status` gives for the only job."""
    (job,) = json.loads(launch("status", "--json", launcher=COMMAND, **options).ends_with(0).out)
    return job["dashboard"]


@contextlib.contextmanager
def page_on(host, folder, **options):
    """The page's errors end up in `page.errors`."""
    need("chromium")
    program = folder / "chromium"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([*host.prefix, shutil.which("chromium")])} "$@"\n')
    program.chmod(0o755)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        page = browser.new_page(**{"viewport": {"width": 1200, "height": 900}, **options})
        page.set_default_timeout(1000 * DEADLINE)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        yield page
        browser.close()
