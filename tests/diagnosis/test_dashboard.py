"""Real jobs with their dashboard open in headless Chromium: what a person reads, beside the other views."""

import contextlib
import re
import signal
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import SCRIPTS, until
from tests.support.browser import dashboard_of, figure, page_on, point_at_dot, shares, wait_for_state
from tests.support.goodput import check_report, paced, report, status, true_goodput, wait_for_step
from tests.support.jobs import COMMAND

pytestmark = pytest.mark.slow

SHORT_STALLS = {"PYTHONPATH": f"{SCRIPTS}/short_stalls:{SCRIPTS}", "STALL_AFTER": "3"}
FETCH = """
import sys, urllib.request as u
request = u.Request(sys.argv[1], headers=dict([sys.argv[2:]]))
print(u.build_opener(u.ProxyHandler({})).open(request).read().decode())
"""


class Views:
    """The four views of the job whose dashboard is on this host."""

    def __init__(self, launch, host, page, folder):
        self.launch, self.host, self.page, self.folder = launch, host, page, folder

    def start(self, *words, **options):
        job = self.launch("--dashboard-address=8000", *words, on=self.host, **options)
        self.open(job)
        return job

    def open(self, job):
        job.wait_for("dashboard on")
        listed = lambda: "dashboard" in self.launch("status", launcher=COMMAND, on=self.host).ends_with(0).out  # noqa: E731
        until(listed, job.__str__)
        self.page.goto(dashboard_of(self.launch, on=self.host))

    def metrics(self):
        words = ("http://127.0.0.1:8000/metrics", "Host", "localhost")
        text = self.launch("-c", FETCH, *words, launcher=[sys.executable], on=self.host).ends_with(0).out
        samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
        return {".".join([each.name[10:], *each.labels.values()]): each.value for each in samples}

    def check_live(self, state):
        """Every view has this state and the true goodput. Returns the status and the metrics."""
        began, seen, metrics = self.page.evaluate("timeline.header.began"), self.status(), self.metrics()
        assert seen["state"] == state and seen["goodput"] == true_goodput(self.folder, began, seen["seconds"])
        seconds = sum(value for name, value in metrics.items() if name.startswith("time_seconds."))
        assert metrics["goodput_ratio"] == true_goodput(self.folder, began, seconds)
        assert [name for name in metrics if name.startswith("state.") and metrics[name]] == [f"state.{state}"]
        assert self.page.inner_text("#state") == state
        self.check_page()
        check_report(self.folder, report(self.launch))
        return seen, metrics

    def status(self):
        return status(self.launch, on=self.host)

    def check_page(self):
        read = "[$('figures').querySelector('b').innerText, timeline.header.began, timeline.overview.seconds]"
        text, *period = self.page.evaluate(read)
        assert float(text.removeprefix("at least ").removesuffix("%")) / 100 == true_goodput(
            self.folder, *period
        )
        return shares(self.page)

    def check_end(self):
        """The page, which has outlived its job, and the report are true. Returns the page's shares."""
        overview = check_report(self.folder, report(self.launch))
        assert self.page.inner_text("#state") == overview["state"]
        assert not self.page.inner_text("#notices") and self.page.errors == []
        return self.check_page()


@pytest.fixture
def views_on(launch, tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield lambda host: Views(launch, host, cleanup.enter_context(page_on(host, tmp_path)), tmp_path)


@pytest.fixture
def views(views_on, network):
    return views_on(network.host("A"))


def test_a_success_stays_on_the_page_also_when_another_job_takes_the_port(views, write, tmp_path):
    job, page = views.start("--max-restarts=1", *paced({"load": 2})), views.page
    wait_for_step(tmp_path, 80, job)
    assert wait_for_state(page, "running") == "good"
    seen, metrics = views.check_live("running")
    assert seen["step"] >= 80 and metrics["step"] >= seen["step"] and 2 < seen["steps_per_second"] <= 10.1
    assert re.fullmatch(r"[\d.]+ steps a second", figure(page, "step")[1])
    assert figure(page, "a failure now") == (
        "costs a restart",
        "and all since the script's own last checkpoint",
    )
    write("done", "")
    job.ends_with(0)
    assert page.inner_text("#state") == "succeeded" and page.locator("#state.good").count()
    assert views.check_end()["starting"] > 0.05 and page.inner_text("#no-incidents") == "None."

    before, requests = page.inner_text("body"), []
    page.on("request", lambda request: requests.append(request.url))
    other = views.launch(
        "--dashboard-address=8000", write("other.py", "import time\ntime.sleep(3)"), on=views.host
    )
    other.ends_with(0)
    assert (page.inner_text("body"), requests) == (before, [])


def test_an_exception_is_shown_whole_without_its_colours(views, write):
    script = write("w.py", """
        import kit, reconvene as rc
        rc.heartbeat()
        kit.wait_for("fail")
        start = "\\x1b[1;31mthe start\\x1b[0m "
        raise FileNotFoundError(start + "of a long message\\n" * 5000 + "the end")
        """)  # fmt: skip
    job, page = views.start(script), views.page
    until(lambda: page.get_by_text("ends the job").count(), lambda: page.inner_text("body"))
    write("fail", "")
    job.ends_with(1)
    assert wait_for_state(page, "failed", "^rank 0 .* raised FileNotFoundError: the start of a long") == "bad"
    ending = page.inner_text("#ending")
    assert re.search(r'status 1\nTraceback.*\n +File ".*w.py", line 6', ending) and "the end" in ending
    assert "FileNotFoundError: the start of" in ending and "Try: check that the path exists on A" in ending
    assert not re.search(r"\x1b|x1b|\[0m", page.text_content("#ending") + page.text_content("header"))
    assert page.title() == "w.py · failed · reconvene" and shares(page) and page.errors == []


def test_sigterm_is_the_outcome_and_the_last_save_is_shown(views, tmp_path):
    job, page = views.start("--max-restarts=1", *paced({"sign": "commit", "save": 30})), views.page
    wait_for_step(tmp_path, 100, job)
    seen, metrics = views.check_live("running")
    cost, saved = seen["failure_cost"], seen["checkpoints"]["commit"]
    assert (cost["steps"], cost["unsaved_steps"], saved % 30) == (1, seen["step"] - saved, 0) and saved >= 60
    assert metrics["time_seconds.saving"] >= 1.8
    # Right after a save the two costs are the same, and only one is said.
    said = r"costs 1 step \(.*\) and the loss of all nodes costs"
    until(lambda: re.match(said, " ".join(figure(page, "a failure now"))), lambda: page.inner_text("body"))
    job.signal(signal.SIGTERM)
    job.ends_with(143)
    assert wait_for_state(page, "failed", r"^A \(pid \d+\) was stopped by SIGTERM") == "bad"
    assert views.check_end()["saving"] > 0.03
    assert figure(page, "last save")[0] == f"commit {figure(page, 'step')[0]}"


def test_a_crash_loop_has_the_goodput_of_its_three_seconds_of_work(views):
    plans = paced({"until": 30, "then": "crash"}, {"load": 6, "first": 30, "until": 30, "then": "crash"})
    job, page = views.start("--max-restarts=4", "--max-backoff=0", *plans), views.page
    assert (
        wait_for_state(page, "paused", r"bad batch at step 30; restart \d of 4; waiting for the first")
        == "warning"
    )
    seen, metrics = views.check_live("paused")
    assert "bad batch" in seen["reason"] and seen["steps_per_second"] == metrics["steps_per_second"] == 0
    job.ends_with(1)
    assert wait_for_state(page, "failed", "after 4 restarts that ended in the same error") == "bad"
    drawn = views.check_end()
    assert drawn["useful"] < 0.15 and drawn["recovering"] > 0.6
    lost = [float(text.split()[0]) for text in page.locator("#incidents summary b").all_inner_texts()]
    total = float(page.inner_text("#time [data-kind=recovering] b").split()[0])
    assert len(lost) == 5 and min(lost[1:]) >= 6 and sum(lost[1:]) == pytest.approx(total, abs=0.3)


def test_a_hang_is_a_stall_and_the_steps_after_a_restart_from_a_checkpoint_are_lost(views, write, tmp_path):
    plans = paced(
        {"load": 3, "beats_in_load": True, "until": 50, "then": "hang"},
        {"load": 3, "beats_in_load": True, "first": 20},
    )
    job, page = views.start("--max-restarts=1", "--hang-timeout=20", *plans, env=SHORT_STALLS), views.page
    assert wait_for_state(page, "stalled", r"no progress for \d+ s: rank 0 \(local rank 0 on A") == "bad"
    seen, metrics = views.check_live("stalled")
    assert seen["reason"] == page.inner_text("#reason") and metrics["stalled"] == metrics["running"] == 1
    assert seen["time"]["stalled"] >= 3 and seen["step"] == 50
    page.click("#incidents summary >> nth=0")
    page.locator("#incidents [open]").get_by_text("in fail_at").wait_for()
    wait_for_step(tmp_path, 70, job)
    write("done", "")
    job.ends_with(0)
    time = report(views.launch)["overview"]["time"]
    assert time["stalled"] >= 20 and 3 <= time["done_again"] < time["useful"] and time["recovering"] >= 1
    assert views.check_end()["done_again"] > 0.03
    incident = page.inner_text("#incidents [open]")
    assert "restart 1 of 1" in incident and "Before: the job has stalled" in incident and "Try: " in incident


def test_forming_a_silent_node_and_too_few_nodes_are_never_green(fleet, views_on, tmp_path):
    fleet.configure("2", "--max-restarts=1", "--rdzv-conf=join_timeout=600")
    script, views = paced({"sign": "commit"}), views_on(fleet.hosts["A"])
    views.open(job := fleet.start("A", "--dashboard-address=8000", command=script))
    page = views.page
    assert wait_for_state(page, "forming", r"waiting for more nodes: 1 of 2 nodes here \(A\)") == "warning"
    assert figure(page, "goodput")[0] == "0.0%" and shares(page)["starting"] == 1
    assert views.metrics()["spares"] == 0
    fleet.start("B", command=script)
    wait_for_step(tmp_path, 40, fleet)

    fleet.cut("B")
    assert wait_for_state(page, "stalled", r"waiting for an answer from B \(pid \d+\)") == "bad"
    seen, _ = views.check_live("stalled")
    assert "an answer from B" in seen["reason"] and seen["time"]["stalled"] >= 3
    assert figure(page, "most failures") == ("B", "1 failure")
    fleet.heal("B")
    wait_for_state(page, "running", "^$")

    fleet.kill("B")
    assert wait_for_state(page, "paused", "lost B .*; waiting for more nodes: 1 of 2") == "warning"
    seen, _ = views.check_live("paused")
    assert seen["time"]["paused"] >= 1
    page.click("#incidents summary >> nth=0")
    page.locator("#incidents [open]").get_by_text("`dmesg` on B").wait_for()
    job.signal(signal.SIGINT)
    job.ends_with(130)
    views.check_end()


def test_a_recovery_in_the_process_is_an_incident_that_disturbs_no_reader(views, write, tmp_path):
    plans = ({"sign": "commit", "until": step, "then": "kill"} for step in (30, -1))
    job, page = views.start("--nproc-per-node=2", "--max-restarts=2", *paced(*plans)), views.page
    wait_for_step(tmp_path, 60, job)
    page.locator("#incidents").get_by_text("was killed by SIGKILL; recovery 1 of 2").wait_for()
    page.mouse.click(*point_at_dot(page, 0))
    page.locator("#incidents [open]").get_by_text("may say who killed it").select_text()
    page.locator("#incidents [open] button").evaluate("button => button.focus()")
    reader = "[getSelection().toString(), document.activeElement.textContent, timeline.overview.step]"
    selection, focus, step = page.evaluate(reader)
    assert "who killed it" in selection and focus == "Show in the timeline"

    (victim,) = (each for each in job.processes() if each.environ().get("RANK") == "0")
    victim.kill()
    page.locator("#incidents").get_by_text("recovery 2 of 2").wait_for()
    until(lambda: page.evaluate(reader)[2] > step + 40, job.__str__)
    assert page.evaluate(reader)[:2] == [selection, focus]
    seen, _ = views.check_live("running")
    assert seen["failure_cost"]["ends_job"] and seen["time"]["recovering"] > 0 and seen["generation"] == 3
    write("done", "")
    job.ends_with(0)
    views.check_end()


def test_a_job_over_ssh_shows_another_hosts_failure_and_its_end(cluster, launch, views_on, write):
    cluster.add("ab")
    views = views_on(cluster.hosts["a"])
    plans = paced({"until": 100, "then": "crash", "waits": True})
    views.open(job := launch("-H", "a,b", "--dashboard-address=8000", *plans, on=cluster.desk))
    write("go on", "")
    job.ends_with(1)
    assert (
        wait_for_state(views.page, "failed", r"^rank 1 \(local rank 0 on b.* bad batch at step 100") == "bad"
    )
    views.check_end()
    assert views.page.locator("#labels button").all_inner_texts() == ["b\n1", "a"]


def test_a_killed_agent_leaves_what_was_last_seen_and_the_next_job_does_not_replace_it(views, write):
    job, page = views.start(*paced({"sign": "none"})), views.page
    wait_for_state(page, "running")
    assert figure(page, "goodput")[0] == "unknown" and views.status()["goodput"] is None
    assert "goodput_ratio" not in views.metrics() and shares(page)["useful"] == 0
    job.signal(signal.SIGSTOP)
    assert wait_for_state(page, "last seen running") == "none"
    job.signal(signal.SIGCONT)
    assert wait_for_state(page, "running") == "good"
    job.process.kill()
    assert wait_for_state(page, "last seen running") == "none"
    assert "The agent on A has not answered since" in page.inner_text("#notices")
    with page.expect_response(lambda response: response.status == 403):
        views.launch("--dashboard-address=8000", SCRIPTS / "member.py", on=views.host)
    assert (page.inner_text("#script"), page.inner_text("#state")) == (str(paced()[0]), "last seen running")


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
