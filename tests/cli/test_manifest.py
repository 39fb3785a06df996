"""`reconvene manifest`. A real API server checks its output in tests/kubernetes."""

import re

import pytest
import yaml

from reconvene.cli import run
from reconvene.cli.flags import worker_command
from reconvene.cli.manifest import manifest
from reconvene.config.home_key import home_key
from reconvene.errors import UsageError
from tests.support import kubeflow

AWKWARD = [
    "--",
    "y",
    "no",
    "1e3",
    "0o7",
    "null",
    "",
    "a: b\n---\n#",
    "*x",
    "é😀\x85\u2028\x1b",
    "$(HOME)",
    "$$",
    "$$(A)",
    "$x$",
]


def objects(line, *more):
    return {each["kind"]: each for each in yaml.safe_load_all(manifest(["--image=i", *line.split(), *more]))}


def container(made):
    if "TrainJob" in made:
        return made["TrainJob"]["spec"]["trainer"]
    spec = (
        made["Job"]["spec"] if "Job" in made else made["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker"]
    )
    return spec["template"]["spec"]["containers"][0]


def config_in_pod(argv, variables):
    options, words = run.parser().parse(argv, variables)
    return run.node_config(options, worker_command(options, words), variables)[1]


def as_the_kubelet_passes_it(text):
    return re.sub(r"\$\$|\$\(\w+\)", lambda match: "$" if match[0] == "$$" else "EXPANDED", text)


@pytest.mark.parametrize(
    ("kind", "nnodes", "variables"),
    [
        ("job", "2:4", {}),
        ("job", "4", {}),
        ("pytorchjob", "2:4", kubeflow.pytorch_job("t", 4, elastic=2)["t-worker-1"]),
        ("trainjob", "4", kubeflow.train_job("t", 4)["t-node-0-1"]),
    ],
)
def test_a_pod_runs_what_was_asked_for_with_its_arguments_as_typed(kind, nnodes, variables):
    made = objects(
        f"--kind={kind} --nnodes={nnodes} --gpus=8 --max_rest 3 --no-python echo --image", *AWKWARD
    )
    main = container(made)
    assert main["command"] == ["reconvene", "run"]
    config = config_in_pod(list(map(as_the_kubelet_passes_it, main["args"])), variables)
    policy = config.rendezvous.policy
    assert (policy.nnodes, policy.max_restarts, config.workers) == (nnodes, 3, 8)
    assert list(config.command.arguments) == ["--image", *AWKWARD]


@pytest.mark.parametrize("kind", ["job", "pytorchjob", "trainjob"])
def test_the_token_is_only_in_the_secret_and_never_changes_under_a_running_job(kind, monkeypatch, tmp_path):
    made, again = (objects(f"--kind={kind} --namespace=lab Train_LM.py") for _ in range(2))
    assert made == again
    secret = made.pop("Secret")
    token = secret["stringData"]["token"]
    assert secret["metadata"] == {"name": "train-lm-token", "namespace": "lab"}
    assert len(token) == 64 and token not in str(made) and secret["immutable"] is True
    assert home_key([]).decode() not in str(secret)
    others = [objects(f"--kind={kind} {words}") for words in ("Train_LM.py", "--namespace=lab other.py")]
    for home in (tmp_path, "/proc/none", "/proc/none"):
        monkeypatch.setenv("XDG_STATE_HOME", str(home))
        others.append(objects(f"--kind={kind} --namespace=lab Train_LM.py"))
    assert len({token, *(each["Secret"]["stringData"]["token"] for each in others)}) == 6
    assert container(made)["env"][-1]["valueFrom"] == {
        "secretKeyRef": {"name": "train-lm-token", "key": "token"}
    }
    own = objects(f"--kind={kind} --token-secret=mine t.py")
    assert "Secret" not in own and container(own)["env"][-1]["valueFrom"]["secretKeyRef"]["name"] == "mine"


def test_a_secret_is_mounted_as_files():
    made = objects("--secret=etcd-login:/etcd t.py")
    assert {"name": "secret-0", "mountPath": "/etcd", "readOnly": True} in container(made)["volumeMounts"]
    volumes = made["Job"]["spec"]["template"]["spec"]["volumes"]
    assert {"name": "secret-0", "secret": {"secretName": "etcd-login"}} in volumes


def test_no_exit_is_retried_without_limit():
    spec = objects("--nnodes=4 --retries=2 t.py")["Job"]["spec"]
    assert spec["backoffLimit"] == 8
    assert [rule["action"] for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule] == [
        "FailJob"
    ]
    spec = objects("--kind=pytorchjob --nnodes=4 --retries=2 t.py")["PyTorchJob"]["spec"]
    assert spec["runPolicy"] == {"backoffLimit": 8}
    assert spec["pytorchReplicaSpecs"]["Worker"]["restartPolicy"] == "OnFailure"


def test_a_pod_gets_more_grace_than_its_workers():
    assert (
        objects("--shutdown-timeout=100 t.py")["Job"]["spec"]["template"]["spec"][
            "terminationGracePeriodSeconds"
        ]
        == 115
    )


@pytest.mark.parametrize("kind", ["job", "pytorchjob"])
def test_etcd_is_passed_on(kind):
    made = objects(f"--kind={kind} --nnodes=1:4 --rdzv-backend=etcd --rdzv-endpoint=a,b --no-python true")
    config = config_in_pod(container(made)["args"], kubeflow.pytorch_job("t", 4, elastic=1)["t-worker-0"])
    assert str(config.rendezvous.etcd) == "a:2379,b:2379"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "usage: reconvene manifest"),
        ("--name=My_Job t.py", "small letters"),
        (f"--name={'a' * 46} t.py", "up to 45"),
        ("--memory=32GB t.py", "such as 4, 500m or 32Gi"),
        ("--volume=data t.py", "CLAIM:/DIRECTORY"),
        ("--env=A t.py", "NAME=VALUE"),
        ("--env=RECONVENE_TOKEN=x t.py", "--token-secret"),
        ("--nproc-per-node=0 t.py", "from 1 to"),
        ("--max-restarts=x t.py", "whole number"),
        ("--node-rank=1 t.py", "no place in a manifest"),
        ("--kind=trainjob --nnodes=1:2 t.py", "fixed size"),
        ("--rdzv-backend=etcd t.py", "needs --rdzv-endpoint"),
        ("--rdzv-conf=password=x t.py", "password_file"),
        ("--env=RECONVENE_ETCD_PASSWORD=x t.py", "--secret"),
        ("--rdzv-conf=join_timeout=abc t.py", "join_timeout"),
        ("--nproc-per-node=eight t.py", "from 1 to"),
        ("--rdzv-backend=etcd --rdzv-endpoint=a:b t.py", "--rdzv-endpoint"),
        ("--rdzv-backend=c10d --rdzv-endpoint=a:b t.py", "--rdzv-endpoint"),
        ("--rdzv-backend=etcd --rdzv-endpoint=a --rdzv-conf=user=u t.py", "go together"),
        ("--health-port=29400 t.py", "on which pods meet"),
        ("--volume=a:/dev/shm/ t.py", "another mount"),
        ("--volume=a:/x --secret=b:/x t.py", "another mount"),
        ("t.py \udcff", "not UTF-8"),
    ],
)
def test_bad_input_is_refused_by_name(line, expected):
    with pytest.raises(UsageError, match=expected):
        objects(line)
