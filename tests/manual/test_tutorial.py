"""The tutorial, step by step, with the commands that it gives and the output that it shows."""

import os
import re
import shlex
import signal

import pytest

from tests.support.jobs import COMMAND
from tests.support.manual import assert_shows, blocks, tutorial_scripts

pytestmark = pytest.mark.slow

PLAIN, RECOVERING, SAVING = tutorial_scripts()
ONE_WORD, KILL, JOIN, LEAVE, PREEMPT, RESUME = blocks("docs/tutorial.md", "console")
PAUSE = "time.sleep(0.25)"
# The script's pause gives a reader time to act. Here the script waits for the test instead. It goes on
# committing meanwhile, as a job changes its nodes or stops only at a commit.
HOLD_WHILE = "while {}: kit.record(event='held'), dist.barrier(), time.sleep(0.05), state.commit()"


@pytest.fixture
def follow(launch, write):
    """Starts the command of a block on a script, with something else in place of the script's pause."""

    def start(block, script, pause="pass", **options):
        assert PAUSE in script
        write("train.py", f"import kit\n{script.replace(PAUSE, pause)}")
        words = shlex.split(block.replace("\\\n", "").splitlines()[0].removeprefix("$ reconvene "))
        return launch(*words, launcher=COMMAND, **options)

    return start


def losses(text):
    return {int(epoch): float(loss) for epoch, loss in re.findall(r"epoch (\d): loss ([\d.]+)", text)}


def check(block, job, status=0):
    printed = job.ends_with(status).out + job.err
    assert_shows(re.sub(r"^\$ (.*\\\n)*.*\n", "", block), printed)
    shown = losses(block)
    assert {epoch: losses(printed)[epoch] for epoch in shown} == pytest.approx(shown, abs=2e-4)


def test_the_ordinary_script_runs_with_one_word_changed(follow):
    check(ONE_WORD, follow(ONE_WORD, PLAIN))


def test_a_killed_worker_is_replaced_and_rank_0_keeps_its_process(follow):
    job = follow(KILL, RECOVERING, HOLD_WHILE.format("loader.epoch == 2 and rc.generation() == 1"))
    job.wait_for("held")
    os.kill(int(job.wait_for(r"rank 1 is pid (\d+)")[0]), signal.SIGKILL)
    check(KILL, job)
    assert [len(set(re.findall(rf"rank {rank} is pid (\d+)", job.out))) for rank in (0, 1)] == [1, 2]


def test_a_second_node_comes_and_goes(follow, network):
    pause = HOLD_WHILE.format("dist.get_world_size() != (4 if loader.epoch == 1 else 2)")
    host = network.host("A")  # The endpoint has the default port.
    first = follow(JOIN, RECOVERING, pause, on=host)
    first.wait_for("epoch 1")
    second = follow(JOIN, RECOVERING, pause, on=host)
    first.wait_for("epoch 2")
    second.signal(signal.SIGTERM)
    second.ends_with(143)
    check(JOIN + LEAVE, first)


def test_a_preempted_job_saves_and_resumes_on_more_workers(follow):
    job = follow(PREEMPT, SAVING, HOLD_WHILE.format("loader.epoch == 2"))
    job.wait_for("held")
    job.signal(signal.SIGTERM)
    (commit,) = job.ends_with(143).wait_for(r"saved commit (\d+)")
    check(PREEMPT.replace("commit 38", f"commit {commit}"), job, 143)
    check(RESUME.replace("000000038", commit.zfill(9)), follow(RESUME, SAVING))
