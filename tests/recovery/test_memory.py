"""Which commit a job goes on from, where it is mirrored, and how much memory that may take."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

import reconvene as rc
from reconvene._compat import cgroups
from reconvene.recovery.memory import choice, limits
from reconvene.recovery.memory.choice import Holding
from reconvene.recovery.memory.files import CommitFile, NodeFiles
from reconvene.recovery.memory.headers import Header, Version
from reconvene.recovery.memory.mirror_placement import Site, mirror_holders
from reconvene.testing import kill
from tests.support import total

BLANK = Header(Version(1, 0, 0), True, False, False, 0, 0, 0, 2, 0, 0, 0, 0, 0)


def held(rank, *commits, generation=1, node="A", parts=("",), is_mirror=False, **fields):
    header = BLANK._replace(slot=rank, rank=rank, **fields)
    return [
        Holding(node, header._replace(version=Version(generation, commit, commit)), is_mirror, parts)
        for commit in commits
    ]


@pytest.mark.parametrize(
    ("holdings", "expected"),
    [
        (held(0, 4, 5) + held(1, 3, 4), {"": 4}),
        (held(0, 4, 5) + held(1, 4, is_mirror=True), {"": 4}),
        (held(0, 3, 4, 5) + held(1, 3, is_mirror=True), {"": 5}),
        (held(0, 1, 8, 9) + held(1, 1, is_mirror=True), {"": 9}),
        (held(0, 1, 8, 9, is_per_rank=True) + held(1, 1, is_mirror=True), {"": 1}),
        (held(0, 1, 8, 9, uses_randomness=True) + held(1, 1, is_mirror=True), {"": 1}),
        (held(0, 1, 1009, uses_randomness=True) + held(1, 1, is_mirror=True), {"": 1009}),
        (held(0, 8, 9, is_per_rank=True), {}),
        (held(0, 90, world_size=1) + held(1, 5, generation=2, node="B"), {"": 5}),
        (held(0, 1, 8, 9, slices=2) + held(1, 1, 2, slices=2), {"": 1}),
        (
            held(0, 1, slices=2)
            + held(1, 1, slices=2)
            + held(0, 2, slices=2)
            + held(1, 2, slices=2, sample=7),
            {"": 1},
        ),
        (held(0, 4, 5, world_size=3) + held(1, 3, 4, world_size=3, parts=("", "set")), {"": 4, "set": 4}),
        (held(0, 1, 8, 9) + held(1, 1, 2, parts=("", "set")), {"": 9, "set": 2}),
    ],
    ids=[
        "one back, for one that all have",
        "one back, for one that is mirrored",
        "but not two back",
        "the latest, if one rank's is as good as another's",
        "the mirrored one, for state that differs by rank",
        "the mirrored one, for dropout",
        "but not at any price",
        "none, if a rank's own state is lost",
        "not an evicted rank's",
        "one of which the node has all slices",
        "not one at which the replicas differ",
        "one that a set has too",
        "each its own, for sets that have drifted apart",
    ],
)
def test_the_commit_to_go_on_from(holdings, expected):
    chosen = choice.choose(choice.by_version(holdings), ["", "set"], 2)
    assert {part: commit.version.commit for part, commit in chosen.items()} == expected


@pytest.mark.parametrize(
    ("sites", "leaving", "expected"),
    [
        ("aA aA", "", {}),
        ("aA aA bB bB cC", "", {0: 2, 1: 3, 2: 4, 3: 4, 4: 0}),
        ("aA bA cB dB", "", {0: 2, 1: 3, 2: 0, 3: 1}),
        ("aA bB cC", "ab", {0: 2, 1: 2}),
    ],
    ids=["one node", "a ring", "another host", "nodes that stay"],
)
def test_who_mirrors_whom(sites, leaving, expected):
    assert mirror_holders([Site(*site) for site in sites.split()], leaving) == expected


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/job/task", "cgroup2 cgroup2 rw", ("memory.max", "memory.current", "")),
        (
            "5:memory:/job/task",
            "cgroup cgroup rw,memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_room_in_a_control_group_counts_its_parents_and_not_its_file_cache(
    tmp_path, membership, mount, files
):
    limit, usage, prefix = files
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / {tmp_path} rw - {mount}\n")
    (tmp_path / "job/task").mkdir(parents=True)
    assert cgroups.room(tmp_path) is None
    for folder, most, used in (("job", 1000, 900), ("job/task", 5000, 100)):
        (tmp_path / folder / limit).write_text(f"{most}\n")
        (tmp_path / folder / usage).write_text(f"{used}\n")
    (tmp_path / "job/memory.stat").write_text(
        f"shmem 500\n{prefix}inactive_file 30\n{prefix}active_file 20\n"
    )
    assert cgroups.room(tmp_path) == 150


def here():
    """A moment for a fault."""


def test_a_lone_worker_that_dies_within_a_commit_goes_on_from_the_one_before(distributed):
    @rc.elastic
    def train(state):
        began = state.commits
        while state.commits < 6:
            state.commit()
        return began

    faults = [kill(0, before=CommitFile.write_header, call=6)]  # The first is for the entry.
    assert distributed(1, max_restarts=1, faults=faults).run(lambda: train(rc.State())) == [4]


def test_a_death_during_a_round_that_outlasts_many_steps_costs_one_step(run):
    job = run(2, "--max-restarts=1", text="""
        import threading
        from reconvene.recovery.memory.mirroring import Mirroring

        offer, is_stuck = Mirroring._offer, threading.Event()

        def offer_slowly(mirroring, serial, is_full_check):
            is_new = serial != mirroring._commits.stable.serial
            if rc.generation() == 1 and mirroring._state.is_per_rank and is_new:
                is_stuck.set()
                mirroring._closing.wait()
            return offer(mirroring, serial, is_full_check)

        Mirroring._offer = offer_slowly
        rc.init()

        @rc.elastic
        def train(state):
            kit.record(event="enter", commits=state.commits)
            if rc.generation() > 1:
                return
            state.own = dist.get_rank()
            while total(int(is_stuck.is_set())) < 2:
                state.commit()
            for _ in range(10):
                state.commit()
                total(1)
            if dist.get_rank() == 0:
                kit.record(event="last", commits=state.commits)
                state.commit()
                kit.touch("ahead")
                total(1)
            while not os.path.exists("ahead"):
                time.sleep(0.01)
            die()

        train(rc.State(own=0))
        """).ends_with(0)  # fmt: skip
    (last,) = job.events("last")
    assert [each["commits"] for each in job.events("enter")][2:] == [last["commits"]] * 2


def test_a_rollback_does_not_wait_for_the_slice_of_a_dead_worker(distributed):
    @rc.elastic
    def train(state):
        total(1)
        here()
        state.commit()
        state.rollback()
        total(1)
        return rc.generation(), state.commits

    group = distributed(2, max_restarts=1, faults=[kill(1, before=here)])
    assert group.run(lambda: train(rc.State(model=torch.nn.Linear(300, 300)))) == [(2, 1)] * 2


def test_odd_tensors_come_back_from_a_commit_in_inference_mode(distributed):
    def make():
        numbers = torch.arange(24.0).view(1, 2, 3, 4)
        kinds = (torch.bool, torch.bfloat16, torch.complex64)
        strided = numbers.mT, numbers.contiguous(memory_format=torch.channels_last), numbers[0, 0, 0, 1]
        return [torch.empty(0, 3), (numbers * 1j).conj(), *map(numbers.to, kinds), *strided]

    @rc.elastic
    def train(state):
        state.tensors = make()
        for is_inference in (True, True, True, False, False, False):
            with torch.inference_mode(is_inference):
                state.commit()
        state.tensors = []
        state.rollback()
        return all(map(torch.equal, state.tensors, make())), len(state.tensors)

    def function():
        lazy = torch.nn.LazyLinear(2)
        return train(rc.State(lazy=lazy, optimizer=torch.optim.Adam(lazy.parameters())))

    assert distributed(2, max_restarts=1).run(function) == [(True, 8)] * 2


def test_an_index_may_be_longer_than_one_system_call_moves(monkeypatch):
    monkeypatch.setattr("reconvene.recovery.memory.files.LONGEST_CALL", 3)
    file = NodeFiles((), None).own[0]
    file.write(2, b"0123456789")
    assert (file.read(3, 7), file.read(10, 9)) == (b"1234567", b"89")


def test_the_workers_of_one_host_share_its_free_memory():
    demand = limits.Demand("A", own=30 * 2**20, in_slice=0, besides=0, taken=0, free=100 * 2**20)
    assert not limits.shortage([demand, demand._replace(host="B")], {}, 2, 2)
    assert limits.shortage([demand, demand], {}, 2, 2) == "A would need 120 MiB more, and has 100 MiB free"


@pytest.mark.parametrize("runs_out", ["at the start", "later"])
def test_commits_that_do_not_fit_are_named_and_the_job_relies_on_checkpoints(
    distributed, tmp_path, capfd, runs_out
):
    @rc.elastic
    def train(state):
        began = state.commits
        while state.commits < 8:
            total(1)
            if runs_out == "later" and state.commits == 2:
                state.grown = torch.zeros(5_000_000)
            if state.commits == 5 and rc.generation() == 1:
                while total(int((tmp_path / "commit-000000004").exists())) < 2:
                    pass
                here()
            state.commit()
        return began

    def function():
        limits.free_memory = lambda: 10 * 2**20
        model = torch.nn.Linear(700 if runs_out == "at the start" else 1, 700)
        state = rc.State(model=model, optimizer=torch.optim.Adam(model.parameters()))
        state.checkpoint_to(tmp_path, every_commits=4)
        return train(state)

    assert distributed(2, max_restarts=1, faults=[kill(1, before=here)]).run(function) == [4, 4]


def commit_files(pid):
    return [path for path in Path(f"/proc/{pid}/fd").iterdir() if "reconvene-commit" in os.readlink(path)]


@pytest.mark.slow
def test_a_node_short_of_memory_keeps_three_copies_of_its_model_and_says_when_it_has_no_room(run, tmp_path):
    job = run(3, text="""
        from reconvene.recovery.memory import limits
        rc.init()
        model = torch.nn.ParameterList(torch.ones(250_000) for _ in range(12))

        @rc.elastic
        def train(state, name):
            while not total(int(os.path.exists(name))):
                state.commit()
                if state.commits == 200:
                    kit.record(event=name)

        limits.free_memory = lambda: 100 * 2**20
        train(rc.State(model=model), "first")
        limits.free_memory = lambda: 2**20
        train(rc.State(model=model, twin=torch.nn.ParameterList(each + 1 for each in model)), "first")
        """)  # fmt: skip
    job.wait_for('"first"', times=3)
    assert 2 * 12e6 < sum(path.stat().st_size for path in commit_files(job.pid)) < 3.1 * 12e6
    (tmp_path / "first").touch()
    (line,) = [each for each in job.ends_with(0).err.splitlines() if "do not fit in memory" in each]
    assert "MiB more, and has 1 MiB free. After a failure all workers go back to the start" in line


def test_nothing_stays_in_memory_after_a_job_of_a_launcher_that_lives_on(distributed):
    def function():
        rc.elastic(rc.State.commit)(rc.State(weights=torch.zeros(1000)))
        agent = rc.recovery.runtime.current().orders.assignment.agent_pid
        return agent, len(commit_files(agent))

    ((agent, files),) = distributed(1, max_restarts=1).run(function)
    assert files > 0
    for process in (psutil.Process(agent), *psutil.Process(agent).children(recursive=True)):
        assert not commit_files(process.pid)


@pytest.mark.slow
def test_handing_over_a_commit_that_is_mirrored_already_leaves_a_file_for_the_next_one(fleet, script):
    command = [script("""
    from reconvene.recovery.memory.mirroring import Mirroring

    hand_over = Mirroring.hand_over

    def hand_over_once_mirrored(mirroring, is_leaving):
        commits = mirroring._commits
        while commits.stable != commits.latest:
            time.sleep(0.01)
        total(1)
        hand_over(mirroring, is_leaving)
        files = [[each.header.rank for each in file.records() if each.header.version == commits.latest]
                 for file in commits.node.mirrors]
        kit.record(event="handed over", files=sorted(files))

    Mirroring.hand_over = hand_over_once_mirrored
    rc.init()

    @rc.elastic
    def train(state):
        kit.record(event="enter")
        commits = state._state_store.memory
        while not total(int(os.path.exists("done"))):
            while total(int(commits.stable != commits.latest)):  # So no round runs ahead of the commits.
                time.sleep(0.01)
            state.commit()

    train(rc.State(weights=torch.ones(3)))
    """)]  # fmt: skip
    fleet.configure("2:3", "--rdzv-conf=last_call_timeout=30")
    a, b, c = (fleet.start(name, command=command) for name in "ABC")
    b.wait_for('"enter"')
    b.signal(signal.SIGTERM)
    fleet.agents.pop("B").ends_with(143)
    c.wait_for('"enter"', times=2)
    fleet.finish()
    assert [each.events("handed over")[0]["files"] for each in (a, c)] == [[[], [2, 1]], [[], [1, 0]]]
