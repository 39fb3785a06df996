"""Kubeflow's schemas on a real API server, and pods made as its operators make them. No operator runs."""

import os
from pathlib import Path

import pytest
import yaml

from tests.kubernetes.cluster import Failed
from tests.support import kubeflow, unavailable


@pytest.fixture(scope="module")
def schemas(kubernetes):
    if not (folder := os.environ.get("KUBEFLOW_SCHEMAS")):
        unavailable("KUBEFLOW_SCHEMAS names no folder with pytorchjobs.crd.yaml and trainjobs.crd.yaml")
    for name in ("pytorchjobs", "trainjobs"):
        kubernetes.kubectl(
            "apply", "--server-side", "-f-", text=(Path(folder) / f"{name}.crd.yaml").read_text()
        )
    kubernetes.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")


@pytest.mark.parametrize(
    ("kind", "nnodes", "field"),
    [("pytorchjob", "2:4", "minReplicas"), ("pytorchjob", "4", "runPolicy"), ("trainjob", "4", "numNodes")],
)
def test_the_manifests_fit_the_schemas(kubernetes, schemas, pods, kind, nnodes, field):
    flags = (f"--kind={kind}", f"--nnodes={nnodes}", "--gpus=8", "--cpus=500m", "--memory=1Gi", "--env=A=1")
    text = pods.generate(*flags, "train.py", "--epochs", "3")
    check = ("create", "--dry-run=server", "--validate=strict", "-f-")
    assert f"{kind}." in kubernetes.kubectl(*check, text=text)
    with pytest.raises(Failed, match="unknown field"):
        kubernetes.kubectl(*check, text=text.replace(field, "nonsense"))


def test_workers_that_start_before_worker_0_has_a_name_wait_for_it_and_train(kubernetes, pods):
    text = pods.generate("--kind=pytorchjob", "--name=late", "--nnodes=2:3", "placed.py")
    secret, job = yaml.safe_load_all(text)
    kubernetes.apply(secret)
    made = kubeflow.pytorch_job("late", 3, elastic=2)

    def start(hostname):
        spec = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
        (container,) = spec["containers"]
        env = [*container["env"], *({"name": name, "value": value} for name, value in made[hostname].items())]
        containers = [{**container, "args": ["placed.py"], "env": env, "livenessProbe": None}]
        spec = {**spec, "hostname": hostname, "restartPolicy": "Never", "containers": containers}
        metadata = {"name": hostname, "labels": {"pod": hostname}}
        service = {"clusterIP": "None", "selector": {"pod": hostname}}
        kubernetes.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": hostname}, "spec": service},
        )

    first, *others = made
    for hostname in others:
        start(hostname)
    pods.wait(lambda: all("name not found" in pods.log(each) for each in others), "the late name to be told")
    assert [pods.find(hostname)["status"]["phase"] for hostname in others] == ["Running"] * 2
    start(first)
    for hostname in made:
        assert pods.ending(hostname)["exitCode"] == 0, str(pods)
        assert pods.records(hostname)[-1]["total"] == 3
