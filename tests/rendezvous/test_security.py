import psutil
import pytest
import trustme

from tests.scripts import living

TOKEN = "do-not-show-this-token"


@pytest.fixture
def endpoint(port):
    return f"127.0.0.1:{port}"


@pytest.mark.slow
def test_only_the_token_admits_and_it_shows_nowhere(c10d, endpoint, write, tmp_path):
    jobs = [c10d(endpoint, 2, "--tee=3", env={"RECONVENE_TOKEN": TOKEN, "HOLD": "go"})]
    jobs[0].wait_for("1 of 2 nodes")
    for token in ("wrong", ""):
        stranger = c10d(endpoint, 2, "--rdzv-conf=join_timeout=4", env={"RECONVENE_TOKEN": token})
        assert "its --rdzv-id or token differs" in stranger.ends_with(200).err.rpartition("reconvene: ")[2]
    jobs.append(c10d(endpoint, 2, f"--token-file={write('token', TOKEN + chr(10))}", env={"HOLD": "go"}))
    for job in jobs:
        job.wait_for("RANK")
        commands = living.each_of(job.processes(), psutil.Process.cmdline)
        started = [process for process in job.processes() if process.pid != job.pid]
        environments = living.each_of(started, psutil.Process.environ)
        assert commands and environments and TOKEN not in str(commands + environments)
    (tmp_path / "go").touch()
    for job in jobs:
        job.ends_with(0)
    holders = [path.name for path in tmp_path.rglob("*") if path.is_file() and TOKEN in path.read_text()]
    assert holders == ["token"]


@pytest.mark.slow
def test_tls(c10d, endpoint, tmp_path):
    def flags(name):
        authority = trustme.CA()
        node = authority.issue_cert("node")
        files = {"ca": authority.cert_pem, "cert": node.cert_chain_pems[0], "key": node.private_key_pem}
        for kind, blob in files.items():
            blob.write_to_path(tmp_path / f"{name}.{kind}")
        return [f"--tls-{kind}={name}.{kind}" for kind in files]

    ours = flags("ours")
    first = c10d(endpoint, 2, *ours)
    first.wait_for("1 of 2 nodes")
    assert "it uses TLS and we do not" in c10d(endpoint, 2).ends_with(2).err
    first.wait_for("turned away 127.0.0.1: we use TLS and it does not")
    assert "TLS failed" in c10d(endpoint, 2, *flags("theirs")).ends_with(2).err
    for job in (c10d(endpoint, 2, *ours), first):
        assert job.ends_with(0).records()[0]["WORLD_SIZE"] == "2"
