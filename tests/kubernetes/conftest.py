import contextlib
import json
import re
import shutil

import pytest

from reconvene.cli.manifest import manifest
from tests.kubernetes.cluster import Cluster, Failed
from tests.kubernetes.image import IMAGE
from tests.support import SCRIPTS, until


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as made:
        made.start()
        yield made


class Pods:
    """Those of one test, by host name."""

    def __init__(self, cluster):
        self._cluster = cluster

    def generate(self, *words):
        return manifest([f"--image={IMAGE}", *(f"--volume={each}" for each in self._cluster.volumes), *words])

    def find(self, hostname):
        for pod in self._cluster.get("pods")["items"]:
            if pod["spec"].get("hostname") == hostname and "deletionTimestamp" not in pod["metadata"]:
                return pod
        return None

    def log(self, hostname):
        with contextlib.suppress(Failed):
            if pod := self.find(hostname):
                return self._cluster.kubectl("logs", pod["metadata"]["name"])
        return ""

    def records(self, hostname, event=None):
        found = map(json.loads, re.findall(r'^\{"RANK".*\}$', self.log(hostname), re.MULTILINE))
        return [record for record in found if record.get("event") == event]

    def wait(self, condition, what):
        return until(condition, lambda: f"{what}\n{self}")

    def ending(self, hostname):
        def terminated():
            statuses = (self.find(hostname) or {}).get("status", {}).get("containerStatuses")
            return statuses and statuses[0]["state"].get("terminated")

        return self.wait(terminated, f"{hostname} to end")

    def __str__(self):
        names = [pod["spec"].get("hostname") for pod in self._cluster.get("pods")["items"]]
        logs = (f"===== {name}\n{self.log(name)[-3000:]}" for name in names)
        return "\n".join([self._cluster.kubectl("get", "events")[-3000:], *logs])


@pytest.fixture
def pods(kubernetes):
    shutil.copytree(SCRIPTS, kubernetes.work, dirs_exist_ok=True)
    (kubernetes.work / "done").unlink(missing_ok=True)
    yield Pods(kubernetes)
    kubernetes.kubectl("delete", "jobs,pods", "--all")
