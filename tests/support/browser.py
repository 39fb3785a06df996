"""Headless Chromium on a namespace host, so that it can reach nothing else."""

import contextlib
import json
import shlex
import shutil

from playwright.sync_api import sync_playwright

from tests.support import DEADLINE, need, until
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


# The share of the job's lane that has each kind's colour.
DRAWN = """() => {
    const canvas = document.getElementById("axis"), style = getComputedStyle(canvas), counts = {};
    const { data } = canvas.getContext("2d").getImageData(0, JOB_TOP, canvas.width - RIGHT, JOB_HEIGHT);
    for (let at = 0; at < data.length; at += 4) {
        const colour = "#" + [0, 1, 2].map((part) => data[at + part].toString(16).padStart(2, "0")).join("");
        counts[colour] = (counts[colour] ?? 0) + 4 / data.length;
    }
    return [...$("time").children].map(({ dataset: { kind }, lastChild }) => (
        [kind, counts[style.getPropertyValue(`--${kind}`)] ?? 0, lastChild.textContent]
    ));
}"""


def figure(page, name):
    """A tile's value and its note."""
    tile = page.locator("#figures div", has=page.locator(f'dt:text-is("{name}")'))
    return tuple(tile.evaluate("tile => [...tile.lastChild.children].map(each => each.textContent)"))


def shares(page):
    """The share of the time that the page writes for each kind, once it is checked against what is drawn."""
    written = {}
    for kind, drawn, text in page.evaluate(DRAWN):
        written[kind] = float(text.removesuffix("%")) / 100
        assert abs(drawn - written[kind]) < 0.005, (kind, drawn, text)
    assert abs(sum(written.values()) - 1) < 0.005
    return written


def wait_for_state(page, state, reason=""):
    """Returns the colour in which the page has said so."""
    said = """([state, reason]) => {
        const [pill, why] = ["state", "reason"].map((id) => document.getElementById(id));
        const isSaid = pill.textContent === state && new RegExp(reason).test(why.textContent);
        return isSaid && (pill.className || "none");
    }"""
    return until(lambda: page.evaluate(said, [state, reason]), lambda: f"{state}\n{page.inner_text('body')}")


def point_at_dot(page, number):
    """Moves the pointer to where an incident's dot is drawn."""
    place = """(number) => [...dots].flatMap(([canvas, drawn]) => {
        const { left, top } = canvas.getBoundingClientRect();
        return drawn.filter((dot) => dot.incident.number === number).map(({ x, y }) => [left + x, top + y]);
    })"""
    ((x, y),) = page.evaluate(place, number)
    page.mouse.move(x, y)
    return x, y
