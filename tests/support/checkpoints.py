"""Looking into a folder of checkpoints, and at what a job says about it."""

import json
import urllib.request

from tests.support.jobs import COMMAND


def commits(folder):
    return sorted(int(path.name[7:]) for path in folder.glob("commit-*") if path.name[7:].isdigit())


def contents(folder):
    """Every file of its checkpoints."""
    return {path: path.read_bytes() for path in folder.glob("*commit-*/*")}


def status_of(launch, job, **options):
    """What `reconvene status` knows of a job's checkpoints."""
    asked = launch("status", "--json", job.pid, launcher=COMMAND, **options).ends_with(0)
    return json.loads(asked.out)[0]["checkpoints"]


def metrics_of(job):
    (url,) = job.wait_for(r"dashboard on .*: (http://[^/]+/)")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}metrics") as answer:
        samples = (
            line for line in answer.read().decode().splitlines() if line.startswith("reconvene_checkpoint")
        )
        return {
            line.split()[0].removeprefix("reconvene_checkpoint_"): float(line.split()[-1]) for line in samples
        }
