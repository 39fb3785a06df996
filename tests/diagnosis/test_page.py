"""The page of `reconvene report`, in headless Chromium."""

import re

import pytest

from reconvene.diagnosis import event_log, events
from tests.support import DEADLINE, ROOT
from tests.support.browser import figure, page_on, point_at_dot, shares
from tests.support.jobs import COMMAND
from tests.support.large_job import HEADER, WORST, large_job

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!-- {policy}"
IS_IN_VIEW = """(node) => {
    const { x, y, width, height } = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


@pytest.fixture
def page(network, tmp_path):
    with page_on(network.host("A"), tmp_path, viewport={"width": 1366, "height": 768}) as opened:
        yield opened
        assert opened.errors == []


@pytest.fixture
def show(launch, page, tmp_path):
    def show_report(*words):
        launch("report", *words, launcher=COMMAND).ends_with(0)
        page.goto((tmp_path / "report.html").as_uri())

    return show_report


@pytest.fixture
def stored(tmp_path):
    def store(logged):
        log = event_log.EventLog(HEADER, pytest.fail)
        log.replace(HEADER, logged)
        log.write_to(str(tmp_path), "stored.jsonl")
        log.close(DEADLINE)
        return log.path

    return store


def labels(page):
    return page.locator("#labels button span").all_inner_texts()


def listed(page):
    return page.locator("#incidents summary span").all_inner_texts()


def test_a_real_jobs_page_loads_nothing_and_shows_its_workers_text_as_text(
    launch, write, page, show, tmp_path
):
    script = write("<b>.py", f"import time, kit\nkit.rank() or time.sleep(999)\nraise ValueError({MARKUP!r})")
    launch("--nproc-per-node=2", "--max-restarts=1", script).ends_with(1)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    show()
    assert (page.title(), page.inner_text("#state")) == ("<b>.py · failed · reconvene", "failed")
    assert f"ValueError: {MARKUP}" in page.inner_text("#ending pre")
    page.click("#notes summary")
    page.click("#incidents summary >> nth=1")
    page.locator("#incidents [open] pre").wait_for()
    assert len(listed(page)) == 2 and page.locator("img").count() == 0
    assert shares(page)["unknown"] > 0 and requests == [(tmp_path / "report.html").as_uri()]


def test_500_hosts_and_5000_incidents_can_be_read(page, show, stored):
    show(path := stored(large_job()))
    assert path.stat().st_size < event_log.MAX_SIZE
    assert page.inner_text("#incidents-title") == "Incidents (5,000)" and page.locator("*").count() < 3000
    assert len(set(labels(page))) == 500 and all(
        re.fullmatch(r"ip-10-0-\d-\d+", each) for each in labels(page)
    )
    worst = page.locator("#labels button").first
    assert worst.get_attribute("title") == WORST and worst.evaluate(IS_IN_VIEW)
    counts = [int(each or 0) for each in page.locator("#labels b").all_inner_texts()]
    assert counts == sorted(counts, reverse=True) and sum(counts) == 5000 and counts[0] >= 500
    assert figure(page, "most failures") == ("ip-10-0-0-31", f"{counts[0]} failures")
    assert 0.05 < shares(page)["done_again"] < 0.1

    # Each dot of the lanes in view is its own host's, and leads to its incident.
    page.locator("#lanes").evaluate("lanes => { lanes.scrollIntoView(); lanes.scrollTop = 4000; }")
    page.wait_for_function("() => dots.get($('rows'))[0].incident.host === view.lanes[200].host.name")
    for number, host in page.evaluate(
        "dots.get($('rows')).slice(0, 40).map(({ incident }) => [incident.number, incident.host])"
    ):
        x, y = point_at_dot(page, number)
        assert page.evaluate("(y) => document.elementFromPoint(200, y).closest('button').title", y) == host
        assert re.search(f"failure {number + 1}: .*{host}", page.inner_text("#tip"))
    page.mouse.click(x, y)
    opened = page.locator("#incidents [open]")
    assert f"failure {number + 1}:" in opened.inner_text() and opened.locator("summary").evaluate(IS_IN_VIEW)

    # From the list, the whole incident and its host's lane come into view.
    page.locator("#lanes").evaluate("lanes => { lanes.scrollTop = 0; }")
    opened.get_by_text("Show in the timeline").click()
    assert page.locator(f'#labels [title="{host}"]').evaluate(IS_IN_VIEW)
    point_at_dot(page, number)
    assert f"failure {number + 1}:" in page.inner_text("#tip")
    (start, end), at = page.evaluate("[scale().from, scale().to]"), 600 * (number + 1)
    assert at - 200 < start < at - 10 and at + 70 < end < at + 200
    page.click("#reset")
    assert shares(page) and len(listed(page)) == 101
    page.click("#more")
    assert len(listed(page)) in (200, 201)


def test_one_filter_serves_the_lanes_and_the_list(page, show, stored):
    show(stored(large_job(hosts=320, failures=200)))
    everything = (labels(page), listed(page))
    assert "ip-10-0-1-69" in everything[0]  # It has come late, and has not failed.
    page.check("#troubled")
    assert "ip-10-0-1-69" not in labels(page) and all(page.locator("#labels b").all_inner_texts())
    page.click("#labels button >> nth=0")
    assert labels(page) == ["ip-10-0-0-31"] and len(listed(page)) >= 20
    assert all(WORST in each for each in listed(page)) and page.inner_text("#shown").startswith(
        "1 of 320 hosts"
    )
    page.fill("#filter", '"ip-10-0-0-3"')
    assert labels(page) == ["ip-10-0-0-3"]
    page.fill("#filter", "LOST")
    assert len(listed(page)) == 10 and {each.split()[-1].split(".")[0] for each in listed(page)} == set(
        labels(page)
    )
    page.fill("#filter", "nothing of the kind")
    assert (labels(page), listed(page), page.inner_text("#no-incidents")) == ([], [], "None to show.")
    box = page.locator("#axis").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 50)
    page.mouse.up()
    assert page.evaluate("scale().to - scale().from") == pytest.approx(
        120_600 * 100 / (box["width"] - 10), rel=0.02
    )
    page.click("#reset")
    assert (labels(page), listed(page)) == everything and shares(page) and page.is_disabled("#reset")
    assert (page.input_value("#filter"), page.is_checked("#troubled")) == ("", False)


@pytest.mark.parametrize(
    "hosts",
    [
        [f"ip-10-0-{zone}-7.us-west-{zone}.compute.internal" for zone in range(3)],
        [f"a-very-long-name-of-a-training-job-worker-{number}.its-service.svc" for number in range(30)],
        [
            f"gke-research-cluster-{pool}-pool-5f6a7b8c-x{number}zq"
            for pool in ("h100", "a100")
            for number in range(15)
        ],
        ["10.0.0.1", "10.0.0.2", "11.0.0.2"],
        ["node.east.example.com", "node.west.example.com"],
    ],
    ids=["zones", "pods", "pools", "addresses", "domains"],
)
def test_labels_keep_what_differs(page, show, stored, hosts):
    nodes = tuple(events.NodeRanks(host, 1, rank, 1) for rank, host in enumerate(hosts))
    show(stored([events.Generation(1.0, 1, 0, False, nodes), events.Alive(5.0)]))
    assert len(set(labels(page))) == len(hosts)
    assert page.locator("#labels span").evaluate_all(
        "all => all.every(each => each.scrollWidth <= each.clientWidth)"
    )


def test_logs_without_the_jobs_outcome_claim_none(page, show, stored):
    show(stored([events.End(9.0, 200, "gave up", advice="look at the others")]))
    assert (page.inner_text("#state"), page.inner_text("#reason")) == ("failed", "gave up")
    assert "Try: look at the others" in page.inner_text("#ending")
    started = events.Generation(1.0, 1, 0, False, (events.NodeRanks("a", 1, 0, 1),))
    show(stored([started, events.Straggler(2.0, "rank 0 is slow"), events.Alive(5.0)]))
    assert page.inner_text("#state") == "last seen running" and not page.locator(".good").count()
    assert re.fullmatch("The log ends at .*", page.inner_text("#notices"))
    show(stored([started, events.End(9.0, 0, "a is done", job="goes_on")]))
    assert page.inner_text("#state") == "last seen running"
    assert re.search("left the job at .*: a is done", page.inner_text("#notices"))


def test_a_log_of_format_1_is_shown_whole(page, show):
    show(ROOT / "tests/diagnosis/events-1.jsonl")
    assert page.inner_text("#reason") == "rank 0 raised ValueError: bad batch"
    assert (
        figure(page, "goodput") == ("94.1%", "with 6.0 s lost")
        and shares(page)
        and labels(page) == ["a", "b"]
    )
    page.click("#incidents summary >> nth=1")
    page.locator("#incidents [open]").get_by_text("step 7 é").wait_for()
    page.click("#notes summary")
    page.locator("#notes").get_by_text("0:00:20  rank 3 on b is a straggler").wait_for()
    assert "ranks 1-3: waiting in a collective" in page.inner_text("#ending")
