"""Checkpoints in object stores."""

import contextlib
import signal

import pytest
import safetensors.torch

from tests.support import until
from tests.support.checkpoints import status_of
from tests.support.jobs import COMMAND
from tests.support.object_stores import GCS, S3

pytestmark = pytest.mark.slow

URL = '"s3://bucket/run"'


@pytest.fixture
def s3(network, tmp_path):
    with contextlib.closing(S3(network.host("store"), tmp_path / "s3")) as server:
        yield server


@pytest.fixture
def in_s3(count, s3):
    def start(*words, folder=URL, env=None, **script):
        return count(*words, folder=folder, on=s3.host, env=s3.env | (env or {}), **script)

    return start


def test_a_job_saves_prunes_resumes_and_is_exported_in_s3_and_a_second_is_refused(
    in_s3, s3, launch, tmp_path
):
    setup = "state.model = torch.nn.Linear(2, 1); torch.nn.init.constant_(state.model.weight, 3)"
    in_s3(2, steps=6, options="every_commits=2, keep=2", setup=setup, after="state.weights += 10").ends_with(
        0
    )
    assert s3.directories("bucket/run") == [".lease", "commit-000000004", "commit-000000006"]
    assert not (tmp_path / "s3:").exists()

    hold = 'state.steps == 7 and (kit.record(event="held"), time.sleep(999))'
    first = in_s3(1, folder='__import__("pathlib").Path("s3://bucket/run/")', setup=setup, step=hold)
    first.wait_for("held")
    assert (
        first.events("enter")[0]["weight"] == 16
        and "resuming from s3://bucket/run/commit-000000006" in first.err
    )
    assert "waiting" not in first.err.replace("waiting for libraries", "")
    assert f"(pid {first.pid}, " in in_s3(0).ends_with(1).err.splitlines()[-1]
    first.signal(signal.SIGINT)
    first.ends_with(130)
    assert "commit-000000007" in s3.directories("bucket/run")

    launch("export", "s3://bucket/run", "w.safetensors", launcher=COMMAND, on=s3.host, env=s3.env).ends_with(
        0
    )
    assert safetensors.torch.load_file(tmp_path / "w.safetensors")["weight"].tolist() == [[3, 3]]

    for env, complaint in (
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "signature"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
    ):
        job = in_s3(0, env=env, options="timeout=3", steps=1).ends_with(1)
        assert "cannot keep checkpoints in s3://" in job.err and complaint in job.err and not job.records()


def test_kills_in_mid_upload_leave_the_checkpoint_before_and_no_garbage(in_s3, s3):
    setup = """
        import s3fs
        from reconvene.recovery.memory import limits
        limits.shortage = lambda *_: "there is no room"  # So each restart resumes from the bucket.
        real = s3fs.S3File._upload_chunk
        def upload_chunk(file, final=False):
            result = real(file, final)
            if "commit-000000004" in file.path and file.parts and (once("part") or (final and once("whole"))):
                die()
            return result
        s3fs.S3File._upload_chunk = upload_chunk
    """
    options = 'every_commits=2, storage_options={"default_block_size": 5 * 2**20}'
    job = in_s3(1, "--max-restarts=2", steps=5, size=5_000_000, options=options, setup=setup).ends_with(0)
    assert [(record["steps"], record["weight"]) for record in job.events("enter")] == [(0, 0), (2, 2), (2, 2)]
    assert s3.directories("bucket/run") == [".lease", *(f"commit-{commit:09}" for commit in (2, 4, 5))]
    assert len(s3.ask("fs.find('bucket/run/commit-000000004')")) == 4
    assert in_s3(0, steps=5, size=5_000_000).ends_with(0).events("end")[0]["weight"] == 5


def test_training_and_a_recovery_go_on_while_the_server_is_gone_and_the_last_save_waits_for_it(
    in_s3, s3, launch, tmp_path
):
    step = 'rc.slot() == 0 and os.path.exists("kill") and once("killed") and die()'
    job = in_s3(
        2,
        "--max-restarts=1",
        options="every_seconds=0.5",
        pause=0.01,
        step=step,
        env={"AWS_MAX_ATTEMPTS": "1"},
    )
    job.wait_for('"enter"')
    until(lambda: status_of(launch, job, on=s3.host)["commit"], job.__str__)
    s3.kill()
    job.wait_for("cannot save commit .*Could not connect to the endpoint URL")
    until(lambda: "Could not connect" in status_of(launch, job, on=s3.host)["error"], job.__str__)
    (tmp_path / "kill").touch()
    job.wait_for('"enter"', times=4)
    (tmp_path / "done").touch()
    job.wait_for("the state is kept")
    s3.start()
    (steps,) = {record["steps"] for record in job.ends_with(0).events("end")}
    (entry,) = in_s3(0).ends_with(0).events("enter")
    assert (entry["steps"], entry["weight"]) == (steps, steps) and "going back" not in job.err


def test_a_job_saves_and_resumes_in_gcs(count, network, tmp_path):
    with contextlib.closing(GCS(network.host("store"), tmp_path / "gcs")) as gcs:
        options = f"every_commits=2, keep=1, timeout=20, storage_options={gcs.options}"
        for steps in (5, 7):
            job = count(0, folder='"gs://bucket/run"', options=options, steps=steps, on=gcs.host, env=gcs.env)
            assert "cannot" not in job.ends_with(0).err
    assert (
        job.events("enter")[0]["weight"] == 5 and "resuming from gs://bucket/run/commit-000000005" in job.err
    )
