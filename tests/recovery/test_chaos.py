"""Seeded blows at random moments. `--blows N` deals more."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from tests.support import SCRIPTS, until

REGRESSION = SCRIPTS / "regression.py"
ENDLESS = ["--max-restarts=100000", "--max-backoff=0"]
QUICK = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=2"
# Each wait is bounded, and their number is the caller's choice.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]


class Log:
    """Reads each line of a long output only once."""

    def __init__(self, job):
        self._job = job
        self._offset = 0
        self.started, self.entered = [], set()

    def update(self):
        records, self._offset = self._job.records_from(self._offset)
        self.started += [record["pid"] for record in records if record["event"] == "start"]
        self.entered |= {record["pid"] for record in records if record["event"] == "enter"}
        assert self._job.running, self._job


@pytest.mark.parametrize(
    ("signum", "usual"), [(signal.SIGKILL, 40), (signal.SIGSTOP, 3)], ids=["kill", "freeze"]
)
def test_workers_are_struck_at_random_moments(launch, request, tmp_path, assert_undisturbed, signum, usual):
    dice, blows = random.Random(1), request.config.getoption("--blows") or usual
    job = launch("--nproc-per-node=4", *ENDLESS, QUICK, REGRESSION, env={"PAUSE": "0.002"})
    log, struck = Log(job), set()

    def victims():
        """Also those that are still being healed, but never the last that has the state."""
        log.update()
        holders = log.entered - struck
        return holders and [pid for pid in log.started if pid not in struck and holders - {pid}]

    def is_whole():
        log.update()
        return len(log.entered - struck) == 4

    for _ in range(blows):
        if dice.random() < 0.6:
            until(is_whole, lambda: f"a recovery\n{job}")
        victim = dice.choice(until(victims, lambda: f"a recovery\n{job}"))
        time.sleep(dice.choice([0.01, 0.1, 0.4]) * dice.random())
        psutil.Process(victim).send_signal(signum)
        struck.add(victim)
    until(is_whole, lambda: f"the last recovery\n{job}")
    (tmp_path / "done").touch()
    job.ends_with(0)
    assert len(job.events("start")) == 4 + blows, "a survivor was replaced"
    assert len(job.events("end")) == 4
    print(
        {name: max(r[name] for r in job.events("enter")) for name in ("descriptors", "threads", "generation")}
    )
    assert_undisturbed(job)


def test_nodes_are_cut_off_at_random_moments(fleet, request, tmp_path, assert_undisturbed):
    dice, promotions = random.Random(2), 0
    fleet.configure("2:3", *ENDLESS, QUICK)
    for name in "ABC":
        fleet.start(name, command=[REGRESSION], env={"PAUSE": "0.002"})

    def latest(name):
        return (fleet.agents[name].events("enter") or [{}])[-1]

    def wait_until_whole():
        until(lambda: all(latest(name).get("size") == 3 for name in "ABC"), fleet.__repr__, deadline=700)
        (tmp_path / "slowly").unlink(missing_ok=True)

    for _ in range(request.config.getoption("--blows") or 3):
        wait_until_whole()
        time.sleep(dice.random())
        victim, witness = dice.sample("ABC", 2)
        promotions += latest(victim)["RANK"] == "0"
        fleet.cut(victim)
        until(lambda witness=witness: latest(witness)["size"] == 2, fleet.__repr__)
        fleet.tell("slowly")  # The victim's host may have to cool down first.
        fleet.heal(victim)
    wait_until_whole()  # Or the job could end before the last victim is back in touch.
    fleet.finish()
    assert sum(len(agent.events("start")) for agent in fleet.agents.values()) == 3 + promotions
    assert_undisturbed(*fleet.agents.values())


def test_200_recoveries_leak_nothing(launch, tmp_path):
    limited = ("sh", "-c", 'ulimit -n 256; exec "$@"', "-")
    # In huge pages, as the faults of small ones would take most of this test's time.
    env = {"PAUSE": "0.01", "BALLAST": str(200 * 10**6), "THP_MEM_ALLOC_ENABLE": "1"}
    job = launch("--nproc-per-node=2", "--tee=2", *ENDLESS, REGRESSION, env=env, prefix=limited)
    log, agent, held = Log(job), psutil.Process(job.pid), []
    for recoveries in range(201):
        until(lambda wanted=recoveries + 2: log.update() or len(log.entered) == wanted, job.__str__)
        held.append(agent.num_fds())
        if recoveries < 200:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(log.started[-1]).kill()
    (tmp_path / "done").touch()
    seen = [record for record in job.ends_with(0).events("enter") if record["pid"] == log.started[0]]
    assert len(seen) == 201
    for name, slack in (("descriptors", 2), ("threads", 2), ("megabytes", 30)):
        assert min(record[name] for record in seen[-10:]) <= seen[5][name] + slack, name
    assert max(record["megabytes"] for record in seen) < seen[0]["megabytes"] + 150
    assert min(held[-10:]) <= held[5] + 2


@pytest.mark.parametrize("numbers", [1, 2_000_000])
def test_a_cut_in_the_midst_of_traffic_between_survivors_frees_both(run, numbers):
    job = run(3, "--max-restarts=99", text=f"""
        rc.init()
        kit.record(event="start")
        pair = rc.ProcessSet([0, 2])

        @rc.elastic
        def train(state):
            total(1)
            while rc.generation() < 25:
                if not pair.included():
                    time.sleep(0.05)
                    die()
                dist.all_reduce(torch.zeros({numbers}), group=pair.group)
                state.commit()

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert len(job.events("start")) == 3 + 24 and "stuck" not in job.err
