"""The page, as a file and live, in headless Chromium."""

import random
import signal
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reconvene.diagnosis import events, timeline
from reconvene.diagnosis.page import page as as_html
from tests.support import SCRIPTS
from tests.support.browser import dashboard_of, page_on
from tests.support.jobs import COMMAND

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!-- {policy}"
FETCH = """
import sys, urllib.request as u
request = u.Request(sys.argv[1], headers=dict([sys.argv[2:]]))
print(u.build_opener(u.ProxyHandler({})).open(request).read().decode())
"""
COLOURS = """() => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const counts = {};
    for (let at = 0; at < data.length; at += 4) {
        const colour = "#" + [0, 1, 2].map((part) => data[at + part].toString(16).padStart(2, "0")).join("");
        counts[colour] = (counts[colour] ?? 0) + 1;
    }
    const style = getComputedStyle(canvas);
    return ["work", "lost", "fail"].map((name) => counts[style.getPropertyValue(`--${name}`)] ?? 0);
}"""


@pytest.fixture
def host(network):
    return network.host("A")


@pytest.fixture
def page(host, tmp_path):
    with page_on(host, tmp_path) as opened:
        yield opened


def large_timeline(hosts=125, workers=8, failures=150):
    dice = random.Random(0)
    nodes = tuple(events.NodeRanks(f"gpu{n}", n, n * workers, workers) for n in range(hosts))
    log = []
    for number in range(1, failures + 2):
        at, rank = 600.0 * number, dice.randrange(40 * workers)
        log += [events.Generation(at - 595, number, number - 1, True, nodes), events.Working(at - 590)]
        cause = events.Cause("raised", rank, f"gpu{rank // workers}", 1, f"trace {number}")
        log += [events.Pause(at, f"failure {number} of rank {rank}", cause, 130.0)] * (number <= failures)
    header = events.Log(0.0, 1, "large", "train.py", "gpu0", 1, 0.0)
    return timeline.build_timeline(header, [*log, events.End(at, 0, "")])


def test_a_real_jobs_page_loads_nothing_and_shows_its_workers_text_as_text(launch, write, page, tmp_path):
    script = write("<b>.py", f"import time, kit\nkit.rank() or time.sleep(999)\nraise ValueError({MARKUP!r})")
    launch("--nproc-per-node=2", "--max-restarts=1", script).ends_with(1)
    launch("report", launcher=COMMAND).ends_with(0)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := (tmp_path / "report.html").as_uri())
    assert (page.title(), page.inner_text("#state")) == ("<b>.py · reconvene", "ended with status 1")
    assert f"ValueError: {MARKUP}" in page.inner_text("#ending pre")
    assert page.locator("#incidents details").count() == 2 and page.locator("img").count() == 0
    assert all(page.evaluate(COLOURS))
    assert (requests, page.errors) == ([address], [])


def test_with_a_thousand_workers_it_fits_a_screen_and_can_be_searched_and_zoomed(page, tmp_path):
    told = large_timeline()
    (tmp_path / "large.html").write_bytes(as_html(told))
    page.goto((tmp_path / "large.html").as_uri())
    timeline = page.locator("#timeline")
    assert timeline.get_attribute("aria-label") == "A timeline of 1000 workers on 125 hosts"
    assert timeline.bounding_box()["height"] < 900 and page.locator("*").count() < 1500
    assert all(before := page.evaluate(COLOURS))

    page.click("#more")
    assert page.locator("#incidents details").count() == 150
    page.get_by_text("failure 1 of rank").click()
    page.locator("#incidents [open] button").click()
    assert page.evaluate(COLOURS)[1] > 2 * before[1]
    page.click("#reset")
    assert page.evaluate(COLOURS) == before

    page.check("#troubled")
    troubled = {each.cause.host for each in told.incidents}
    assert timeline.get_attribute("aria-label").endswith(f"on {len(troubled)} hosts")
    page.uncheck("#troubled")
    page.fill("#filter", "gpu124")
    timeline.hover(position={"x": 600, "y": 50})
    assert page.inner_text("#tip").startswith("rank 992 on gpu124, generation")
    box = timeline.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 700, box["y"] + 50)
    page.mouse.up()
    assert page.is_visible("#reset") and page.errors == []


def test_a_job_that_never_formed_has_a_page_too(page, tmp_path):
    told = timeline.build_timeline(
        events.Log(0.0, 1, "j", "t.py", "a", 1, 0.0), [events.End(9.0, 200, "gave up")]
    )
    (tmp_path / "empty.html").write_bytes(as_html(told))
    page.goto((tmp_path / "empty.html").as_uri())
    assert "gave up" in page.inner_text("#ending") and page.errors == []


def test_a_node_that_left_before_the_end_does_not_say_that_the_job_succeeded(page, tmp_path):
    header = events.Log(0.0, 1, "job", "train.py", "gpu0", 1, 0.0)
    (tmp_path / "left.html").write_bytes(
        as_html(timeline.build_timeline(header, [events.End(9.0, 0, "gpu0 is done")]))
    )
    page.goto((tmp_path / "left.html").as_uri())
    assert page.inner_text("#state") == "this node ended with status 0"
    assert "gpu0 is done" in page.inner_text("#ending")


def test_the_dashboard_says_where_it_is_and_when_its_job_is_gone(launch, host, page):
    job = launch("--dashboard", SCRIPTS / "member.py", on=host)
    (shown,) = job.wait_for(r"http://127\.0\.0\.1:\d+/")
    address = dashboard_of(launch, on=host)
    assert address.startswith(f"{shown}?token=")
    page.goto(address)
    assert (page.inner_text("#state"), page.errors) == ("live", [])
    job.signal(signal.SIGTERM)
    page.locator("#state.bad").wait_for()
    job.ends_with(143)


def test_the_dashboard_shows_a_failure_without_a_reload(fleet, launch, tmp_path):
    fleet.form("AB", "2", "--dashboard-address=8000", "--max-restarts=1")
    with page_on(fleet.hosts["A"], tmp_path) as page:
        page.goto(dashboard_of(launch, on=fleet.hosts["A"]).replace("127.0.0.1", "localhost"))
        fleet.tell("fail.B", 7)
        page.locator("#incidents").get_by_text("exited with code 7").wait_for()
    fleet.finish()


def test_metrics_are_on_loopback_unless_another_address_is_given(fleet, launch):
    def fetch(on, address, path="metrics", name=None):
        words = (f"http://{address}:8000/{path}", "Host", name or address)
        return launch("-c", FETCH, *words, launcher=[sys.executable], on=fleet.hosts[on])

    fleet.configure("2", '--rdzv-id=a"b')
    fleet.start("A", "--dashboard-address=8000")
    fleet.start("B", "--dashboard-address=0.0.0.0:8000")
    fleet.settles_as("AB")
    assert "refused" in fetch("C", fleet.hosts["A"].address).ends_with(1).err
    assert "421" in fetch("A", "127.0.0.1", name="rebound.example").ends_with(1).err
    secret = dashboard_of(launch, on=fleet.hosts["A"]).partition("?")[2]
    assert "404" in fetch("A", "127.0.0.1", f"other?{secret}").ends_with(1).err
    for answer in (fetch("A", "127.0.0.1"), fetch("C", fleet.hosts["B"].address)):
        families = text_string_to_metric_families(answer.ends_with(0).out)
        samples = {sample.name: sample for family in families for sample in family.samples}
        assert samples["reconvene_workers"][1:3] == ({}, 2)
        assert (samples["reconvene_running"].value, samples["reconvene_restarts_total"].value) == (1, 0)
    taken = launch("--dashboard-address=8000", SCRIPTS / "member.py", on=fleet.hosts["A"])
    assert "cannot serve the dashboard on 127.0.0.1:8000" in taken.ends_with(2).err
    fleet.finish()
