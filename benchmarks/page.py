"""The page of a job with 500 hosts and 5,000 incidents, beside that of one with a tenth of both."""

import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from playwright.sync_api import Page, sync_playwright

from benchmarks import BIN
from benchmarks.rows import Row
from reconvene.diagnosis.event_log import EventLog
from tests.support.large_job import HEADER, large_job

ROUNDS = 5
# The milliseconds of the page's own work, with the layout that it causes.
TIMED = """(work) => {
    const began = performance.now();
    const scroll = () => { $("lanes").scrollTop += 700; $("lanes").onscroll(); };
    ({ update: show, zoom: draw, scroll })[work]();
    document.body.offsetHeight;
    return performance.now() - began;
}"""
MEASURES = {
    "report": ("`reconvene report` for 500 hosts and 5,000 incidents", " s", 5),
    "open": ("Opening that page", " s", 3),
    "update": ("Showing an update there", " ms", 100),
    "zoom": ("Zooming there", " ms", 50),
    "scroll": ("A frame of scrolling its hosts", " ms", 16),
}


def measure(page: Page, folder: Path) -> dict[str, float]:
    began = time.monotonic()
    subprocess.run([BIN / "reconvene", "report", "."], cwd=folder, check=True, capture_output=True)
    written = time.monotonic()
    page.goto((folder / "report.html").as_uri())
    page.evaluate("() => new Promise(requestAnimationFrame)")
    times = {"report": written - began, "open": time.monotonic() - written}
    for work in ("update", "zoom", "scroll"):
        times[work] = statistics.median(page.evaluate(TIMED, work) for _ in range(ROUNDS))
    return times


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root, sync_playwright() as driver:
        folders = [Path(root, "large"), Path(root, "small")]
        for folder, size in zip(folders, (500, 50), strict=True):
            folder.mkdir()
            log = EventLog(HEADER, print)
            log.replace(HEADER, large_job(size, 10 * size))
            (folder / "events.jsonl").write_bytes(msgspec.json.Encoder().encode_lines([HEADER, *log.events]))
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        turns = [[measure(page, folder) for folder in folders] for _ in range(ROUNDS)]
    for name, (words, unit, target) in MEASURES.items():
        large, small = (statistics.median(turn[side][name] for turn in turns) for side in (0, 1))
        yield Row(words, large, unit, "A tenth of both", small, at_most=target)
