"""Describes a job as Kubernetes objects, and writes those as YAML."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from reconvene.errors import LAUNCHER_FAILED, NEVER_FORMED, NODE_LOST
from reconvene.spec import TOKEN_VARIABLE

Object = dict[str, Any]

ENDPOINT_PORT = 29400
HEALTH_PORT = 29401
TOKEN_KEY = "token"
SHARED_MEMORY = "/dev/shm"
SIGKILL_STATUS, SIGTERM_STATUS = 137, 143


@dataclass(frozen=True)
class KubernetesJob:
    """All that a manifest says about a job, whatever its kind."""

    name: str
    namespace: str | None
    image: str
    min_nodes: int
    max_nodes: int
    arguments: tuple[str, ...]
    """The arguments of `reconvene run`, without the flags that the fields here stand for."""
    names_endpoint: bool
    """Whether the user has given --rdzv-endpoint."""
    is_dynamic: bool
    """Whether its nodes have no fixed ranks."""
    workers: str
    variables: Mapping[str, str]
    resources: Mapping[str, str]
    claims: Mapping[str, str]
    mounted_secrets: Mapping[str, str]
    """This and `claims` give names by the folder that each is mounted on."""
    retries: int
    """How often each pod may be made again, on average, before the job fails."""
    secret: str
    token: str | None
    """The token to put in a new Secret, or None if the Secret exists already."""
    grace: int
    health_port: int
    runtime: str

    @property
    def is_elastic(self) -> bool:
        """Tells whether the job can run with fewer than all of its pods."""
        return self.min_nodes < self.max_nodes


def indexed_job(job: KubernetesJob) -> list[Object]:
    """Returns an Indexed Job, and the headless Service that gives its pods their names."""
    flags = [f"--nnodes={job.min_nodes}:{job.max_nodes}" if job.is_elastic else f"--nnodes={job.max_nodes}"]
    if not job.names_endpoint and job.max_nodes > 1:
        flags += [f"--rdzv-endpoint={job.name}-0.{job.name}:{ENDPOINT_PORT}"]
        if job.is_dynamic:
            flags += ["--rdzv-backend=c10d"]
    flags += [f"--rdzv-id={job.name}"]
    retried = [SIGKILL_STATUS, SIGTERM_STATUS, NEVER_FORMED, NODE_LOST, LAUNCHER_FAILED]
    spec = {
        "completionMode": "Indexed",
        "completions": job.max_nodes,
        "parallelism": job.max_nodes,
        "backoffLimit": job.retries * job.max_nodes,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
                {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": retried}},
            ]
        },
        # No agent exits 0 before the job has succeeded, and a pod that never got a node must not hold it up.
        "successPolicy": {"rules": [{"succeededCount": job.min_nodes}]} if job.is_elastic else None,
        "template": {
            "spec": {"subdomain": job.name, "restartPolicy": "Never", **_pod(job, "reconvene", flags)}
        },
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": job.name},
    }
    return [_object(job, "v1", "Service", spec=service), _object(job, "batch/v1", "Job", spec=spec)]


def pytorch_job(job: KubernetesJob) -> list[Object]:
    """Returns a Kubeflow PyTorchJob. It has workers alone, so that no pod's loss ends the job."""
    policy = {"rdzvBackend": "c10d", "minReplicas": job.min_nodes, "maxReplicas": job.max_nodes}
    workers = {
        "replicas": job.max_nodes,
        # The operator counts no restart under `ExitCode`, so a native crash would repeat without end.
        "restartPolicy": "OnFailure",
        "template": {"spec": _pod(job, "pytorch")},
    }
    spec = {
        "elasticPolicy": policy if job.is_dynamic else None,
        "runPolicy": {"backoffLimit": job.retries * job.max_nodes},
        "pytorchReplicaSpecs": {"Worker": workers},
    }
    return [_object(job, "kubeflow.org/v1", "PyTorchJob", spec=spec)]


def train_job(job: KubernetesJob) -> list[Object]:
    """Returns a Kubeflow TrainJob."""
    pod = _pod(job, "node")
    (container,) = pod["containers"]
    trainer = {key: container[key] for key in ("image", "command", "args", "env")}
    trainer |= {"numNodes": job.max_nodes, "resourcesPerNode": container["resources"]}
    # The rest of a pod is the runtime's, and only some of it can be patched.
    pod["containers"] = [{key: container[key] for key in ("name", "volumeMounts")}]
    nodes = {"name": "node", "template": {"spec": {"template": {"spec": pod}}}}
    patch = {
        "manager": "reconvene",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [nodes]}}},
    }
    spec = {"runtimeRef": {"name": job.runtime}, "trainer": trainer, "runtimePatches": [patch]}
    return [_object(job, "trainer.kubeflow.org/v1alpha1", "TrainJob", spec=spec)]


KINDS: Mapping[str, Callable[[KubernetesJob], list[Object]]] = {
    "job": indexed_job,
    "pytorchjob": pytorch_job,
    "trainjob": train_job,
}


def as_yaml(kind: str, job: KubernetesJob) -> str:
    """Returns the objects of one of the KINDS as YAML, after the token's Secret if that is new."""
    objects = KINDS[kind](job)
    if job.token:
        # Another token would part a running job from its new pods, so the API server is to refuse one.
        secret = _object(job, "v1", "Secret", job.secret, immutable=True, stringData={TOKEN_KEY: job.token})
        objects.insert(0, secret)
    return yaml.dump_all(map(_tidied, objects), Dumper=_Dumper, sort_keys=False, width=2**30)


def _object(job: KubernetesJob, api: str, kind: str, name: str = "", **rest: object) -> Object:
    metadata = {"name": name or job.name, "namespace": job.namespace}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}


def _pod(job: KubernetesJob, container: str, flags: Sequence[str] = ()) -> Object:
    flags = (*flags, f"--nproc-per-node={job.workers}", f"--health-port={job.health_port}")
    token = {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": job.secret, "key": TOKEN_KEY}}}
    volume_of = {claim: f"volume-{number}" for number, claim in enumerate(dict.fromkeys(job.claims.values()))}
    mounts: list[Object] = [
        {"name": volume_of[claim], "mountPath": folder} for folder, claim in job.claims.items()
    ]
    volumes: list[Object] = [
        {"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in volume_of.items()
    ]
    for number, (folder, secret) in enumerate(job.mounted_secrets.items()):
        mounts.append({"name": f"secret-{number}", "mountPath": folder, "readOnly": True})
        volumes.append({"name": f"secret-{number}", "secret": {"secretName": secret}})
    probe = {"httpGet": {"path": "/", "port": job.health_port}, "timeoutSeconds": 5}
    main = {
        "name": container,
        "image": job.image,
        "command": ["reconvene", "run"],
        # Of two equal flags the later counts, which is the user's.
        "args": [_literal(word) for word in (*flags, *job.arguments)],
        "env": [*({"name": name, "value": _literal(text)} for name, text in job.variables.items()), token],
        "resources": {"limits": dict(job.resources)} if job.resources else None,
        # DataLoader workers and NCCL need more than the 64 MB that a container gets.
        "volumeMounts": [{"name": "shm", "mountPath": SHARED_MEMORY}, *mounts],
        # Counting devices imports torch, which may take minutes on a cold node.
        "livenessProbe": {**probe, "periodSeconds": 30, "failureThreshold": 12},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "terminationGracePeriodSeconds": job.grace,
        "containers": [main],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *volumes],
    }


def _literal(text: str) -> str:
    """Escapes a text, as Kubernetes replaces `$(NAME)` with a variable, and `$$` with `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


class _Quoted(str):
    """A text that is always quoted, as parsers disagree on what `y`, `1e3` or `0o7` are otherwise."""


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes each `_Quoted`."""


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


def _tidied(value: Any) -> Any:
    """Returns a copy without empty fields, and with no part shared, which would become an alias."""
    if isinstance(value, dict):
        return {key: _tidied(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_tidied, value))
    return _Quoted(value) if isinstance(value, str) else value
