"""The same command under torchrun and under reconvene, compared."""

import json
import re

import pytest

from tests.support import SCRIPTS
from tests.support.jobs import MARK, RARE_GC, RECONVENE, TORCHRUN

SHOW = SCRIPTS / "show.py"
OURS_ALONE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "RECONVENE_JOB_ID": "*",
    "RECONVENE_LINK": "*",
    "RECONVENE_SLATE": "*",
}


def variables(job, differing=()):
    ignored = {"pid", MARK, "TORCHELASTIC_ERROR_FILE", *differing}
    ignored |= {name for name, value in OURS_ALONE.items() if value == "*"}
    return [
        {name: "*" if name in ignored else value for name, value in r.items()}
        for r in job.ends_with(0).by_rank()
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "differing"),
    [
        (
            "--nproc_per_node 2 --role=coach --max-restarts=3",
            ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"],
        ),
        ("--master-port={port} --rdzv-id=job --signals-to-handle=SIGTERM", []),
        (
            "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:0 --virtual-local-rank",
            ["MASTER_ADDR", "MASTER_PORT"],
        ),
    ],
    ids=["standalone", "static", "c10d"],
)
def test_workers_get_the_same_variables_and_arguments(launch, port, flags, differing):
    words = [*flags.format(port=port).split(), SHOW, "--x=${local_rank}", "two words", "", "$HOME", "\udcff"]
    env = {"RANK": "7", "CUDA_VISIBLE_DEVICES": "4,6"}
    theirs = variables(launch(*words, launcher=TORCHRUN, env=env), differing)
    for start in ([], ["--no-warm"]):
        assert variables(launch(*start, *words, env=env), differing) == [each | OURS_ALONE for each in theirs]


@pytest.mark.slow
def test_logs_have_the_same_layout_and_content(launch, write, tmp_path):
    script = write(
        "talk.py",
        """
        import os, kit
        for stream, name in enumerate(["out", "err"], 1):
            os.write(stream, f"{name} {kit.rank()} loss, fine\\n{name} {kit.rank()} other\\n".encode())
        """,
    )
    flags = "--nproc-per-node=4 --rdzv-backend=c10d --rdzv-endpoint=localhost:0 --rdzv-id=job --role=r"
    flags += " --tee=0:3,1:1,3:3 --redirects=1:2 --local-ranks-filter=0,1,2"
    flags += " --duplicate-stdout-filters=loss,, --duplicate-stderr-filters=x,other"

    def observe(launcher, folder):
        job = launch(*flags.split(), f"--log-dir={folder}", script, launcher=launcher).ends_with(0)
        (run,) = (tmp_path / folder).glob("job_*")
        files = {
            str(p.relative_to(run)): p.is_file() and sorted(p.read_text().splitlines())
            for p in run.rglob("*")
            if p.name != "events.jsonl"
        }
        return files, sorted(job.out.splitlines()), sorted(re.findall(r".*err \d.*", job.err))

    ours = observe(RECONVENE, "ours")
    assert ours == observe(TORCHRUN, "theirs")
    assert ours[0]["attempt_0/filtered_stdout.log"] == ["[r0]:out 0 loss, fine", "[r1]:out 1 loss, fine"]


@pytest.mark.slow
def test_a_recorded_error_reaches_the_agents_own_error_file(launch, write, tmp_path):
    script = write(
        "fail.py",
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise ValueError("bad batch")
        main()
        """,
    )
    records = []
    for launcher in (TORCHRUN, RECONVENE):
        job = launch(
            "-r3", script, launcher=launcher, env={"TORCHELASTIC_ERROR_FILE": "agent.json"}
        ).ends_with(1)
        assert "fail.py FAILED" in job.err and 'raise ValueError("bad batch")' in job.err
        records.append(json.loads((tmp_path / "agent.json").read_text())["message"])
        assert records[-1]["extraInfo"].pop("timestamp").isdigit()
        (tmp_path / "agent.json").unlink()
    assert records[0] == records[1]
    assert records[1]["errorCode"] == 1


@pytest.mark.slow
def test_the_example_has_the_same_falling_losses(launch):
    words = ["--nproc-per-node=2", SCRIPTS.parents[1] / "examples" / "train_lm.py", "--steps=40"]
    ours = launch(*words).ends_with(0)
    assert ours.out == launch(*words, launcher=TORCHRUN, prefix=RARE_GC).ends_with(0).out
    first, middle, last = map(float, re.findall(r"loss (\S+)", ours.out))
    assert first > 5 and first > middle > last
    assert "warm start" not in ours.err
