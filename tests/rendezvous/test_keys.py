"""Jobs with no token, on hosts and users that the tests make."""

import contextlib
import json
import os
import pty
import re
import sys

import pytest

from tests.scripts import living
from tests.support import until
from tests.support.jobs import COMMAND
from tests.support.users import Users

pytestmark = pytest.mark.slow

ADVICE = "Give every node the same secret in RECONVENE_TOKEN or with --token-file"
SCRIPT = """
import json, os, threading, time
from reconvene.ipc.worker_protocol import WorkerRole, WorkerStatus
from reconvene.worker.client import AgentClient
status = WorkerStatus(role=WorkerRole.HELPER)
client = AgentClient("the test", threading.Condition(), status)
secret = client.next_orders().assignment.secret
print(json.dumps({"RANK": os.environ["RANK"], "size": int(os.environ["WORLD_SIZE"]), "secret": secret}))
while client.exit_status is None:
    time.sleep(0.05)  # A private line.
"""
FETCH = """
import http.client, sys
for path in sys.argv[2:]:
    connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", path)
    answer = connection.getresponse()
    print(answer.status, answer.getheader("Referrer-Policy"), answer.getheader("Set-Cookie"), answer.read())
"""


@pytest.fixture
def users():
    with contextlib.closing(Users()) as made:
        yield made


class Site:
    """Hosts A to D. The endpoint is A."""

    def __init__(self, network, launch, folder):
        self.hosts = {name: network.host(name) for name in "ABCD"}
        self._launch, self._folder = launch, folder
        self._place = ("--rdzv-backend=c10d", f"--rdzv-endpoint={self.hosts['A'].address}", "--rdzv-id=job7")
        self.script = self.write("train.py")

    def write(self, name, ending=""):
        (path := self._folder / name).write_text(SCRIPT + ending)
        path.chmod(0o644)
        return path

    def run(self, host, user, *words, nnodes="2:3"):
        flags = (f"--nnodes={nnodes}", "--rdzv-conf=last_call_timeout=0")
        return self.command(host, user, "run", *self._place, *flags, *words or [self.script])

    def status(self, host, user, *words):
        return self.command(host, user, "status", *self._place, *words)

    def command(self, host, user, *words, launcher=COMMAND, **options):
        return self._launch(*words, launcher=launcher, on=self.hosts[host], prefix=user.prefix, **options)


@pytest.fixture
def site(users, network, launch):
    return Site(network, launch, users.folder)


def reach_size(size, *jobs):
    """Returns the secrets that their workers have had."""

    def is_reached():
        assert all(job.running for job in jobs), "\n".join(map(str, jobs))
        return all(job.records() and job.records()[-1]["size"] == size for job in jobs)

    until(is_reached, lambda: "\n".join(map(str, jobs)))
    return {record["secret"] for job in jobs for record in job.records()}


def test_with_a_shared_home_a_stranger_who_knows_the_id_and_has_the_script_is_refused(site, users):
    owner, stranger = users.add(), users.add()
    first, second = (site.run(host, owner) for host in "BA")  # Both make the key at once.
    (secret,) = reach_size(2, first, second)
    assert owner.key.stat().st_mode & 0o777 == 0o600 and len(secret) == 64
    assert owner.key.read_text().strip() not in secret + first.err + second.err

    (quitter := site.write("quit.py")).write_text("raise SystemExit(3)")
    intruders = [
        site.run("C", stranger, quitter),
        site.run("A", stranger),
        site.run("D", stranger, nnodes="1:3"),
    ]
    for job in intruders:
        assert ADVICE in job.ends_with(2).err and not job.records()
    readers = [site.status("C", stranger, "--stacks"), site.status("A", stranger, "--stacks", site.script)]
    readers.append(site.command("A", stranger, "status", "--stacks"))
    for job in readers:
        assert job.ends_with(1).out == ""
    assert "A private line" in site.status("D", owner, "--stacks").ends_with(0).out
    assert len(first.records()) == len(second.records()) == 1

    # The job keeps to the home's key under a new coordinator, and the script may change meanwhile.
    site.write("train.py", "# Edited.")
    third = site.run("C", owner)
    reach_size(3, first, second, third)
    (status,) = json.loads(site.status("D", owner, "--json").ends_with(0).out)
    jobs = {"B": first, "A": second, "C": third}
    jobs.pop(status["host"]).process.kill()
    jobs["new"] = site.run("A", owner)
    until(jobs["new"].records, lambda: str(jobs["new"]))
    assert reach_size(3, *jobs.values()) == {secret}
    assert ADVICE in site.run("D", stranger).ends_with(2).err


def test_with_no_shared_home_the_script_is_the_key_and_another_script_is_told_at_once(site, users):
    on_a = users.add()
    on_b, on_c, on_d = (users.add(on_a.uid) for _ in range(3))
    on_b.home.joinpath(".local").touch()  # No key can be made there.
    other = site.write("other.py", "# Another script.")
    first = site.run("A", on_a)
    first.wait_for("1 of 2:3 nodes here")
    assert ADVICE in site.run("C", on_c, other).ends_with(2).err
    first.wait_for(f"turned away {site.hosts['C'].address}: .*{ADVICE}")

    second = site.run("B", on_b, "--run-path", site.write("same.py"), "--another=argument")
    reach_size(2, first, second)
    third = site.run("C", on_c)
    assert len(reach_size(3, first, second, third)) == 1
    asked = [site.status("C", on_c), site.status("D", on_d, site.script), site.command("B", on_b, "status")]
    for job in asked:
        assert "3 workers on 3 nodes" in job.ends_with(0).out
    assert "give the job's token, or its script" in site.status("D", on_d, other).ends_with(1).err


def test_the_dashboard_is_its_owners_and_metrics_are_numbers_for_everyone(site, users):
    owner, stranger = users.add(), users.add()

    def fetch(user, *paths):
        return site.command("A", user, FETCH, 8000, *paths, launcher=(sys.executable, "-c")).ends_with(0).out

    job = site.command("A", owner, "run", "--dashboard-address=8000", "--log-dir=logs", site.script)
    job.wait_for(r"dashboard on A: http://127\.0\.0\.1:8000/ \(`reconvene status`")
    reach_size(1, job)
    (secret,) = re.findall(
        r"http://127\.0\.0\.1:8000/\?token=(\w{48})", site.command("A", owner, "status").ends_with(0).out
    )
    guesses = ("", "?token=", "?token=%C3%A9", f"?token={secret[:-1]}", f"?other={secret}")
    refused = fetch(stranger, *(path + guess for path in ("/", "/timeline.json", "/x") for guess in guesses))
    assert [line[:3] for line in refused.splitlines()] == ["403"] * 15 and "train.py" not in refused
    for line in fetch(owner, f"/?token={secret}", f"/timeline.json?token={secret}").splitlines():
        assert line.startswith("200 no-referrer None") and "train.py" in line and secret not in line
    metrics = fetch(stranger, "/metrics")
    samples = [line for line in metrics.split("\\n")[1:-1] if not line.startswith("#")]
    assert "reconvene_workers 1.0" in samples
    assert all(
        re.fullmatch(r'reconvene_\w+(\{(state|kind)="[a-z_]+"\})? [-+.e\d]+', line) for line in samples
    )

    seen = living.each_of(job.processes(), lambda each: (each.cmdline(), each.environ()))
    files = [path for path in owner.home.rglob("*") if path.is_file()]
    assert seen and secret not in f"{seen}{job.err}{[path.read_text() for path in files]}"
    assert {path.stat().st_mode & 0o777 for path in files if path.name == "events.jsonl"} == {0o600}

    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal:
        site.command("A", owner, "run", "--dashboard", site.script, stderr=theirs)
        os.close(theirs)
        line = next(line for line in terminal if b"dashboard" in line)
        assert re.search(rb"/\?token=\w{48}\s", line) and secret.encode() not in line
