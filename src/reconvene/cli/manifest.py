"""`reconvene manifest`, which makes YAML of the flags of `run` and a few about pods."""

import argparse
import functools
import math
import re
import secrets
from collections.abc import Sequence
from pathlib import PurePosixPath

from reconvene.cli.flags import FLAGS, job_spec
from reconvene.cli.grammar import Flag, FlagParser
from reconvene.config import etcd, rendezvous, values, worker_count
from reconvene.config.home_key import home_key
from reconvene.config.node import shutdown_timeout
from reconvene.config.values import matching
from reconvene.console import say
from reconvene.errors import UsageError, checked
from reconvene.net.sealing import sign
from reconvene.schedulers import kubernetes, manifests
from reconvene.spec import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE, Command, JobSpec

# Leaves room for the longest suffix, a TrainJob's, within the 63 characters of a host's name.
MAX_NAME = 45
# After the workers' grace, the agent needs a little to leave the job.
GRACE_MARGIN = 15

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_OBJECT_NAME = rf"(?=.{{1,253}}(:|$)){_LABEL}(\.{_LABEL})*"
_job_name = matching(
    rf"[a-z]([-a-z0-9]{{0,{MAX_NAME - 2}}}[a-z0-9])?",
    f"up to {MAX_NAME} small letters, digits and dashes, from a letter to a letter or digit",
)
_object_name = matching(_OBJECT_NAME, "a name of small letters, digits, dashes and dots")
_quantity = matching(r"[0-9]{1,15}(\.[0-9]{1,9})?(m|[kMGTP]|[KMGTP]i)?", "a quantity such as 4, 500m or 32Gi")
_variable = matching(r"(?s)[A-Za-z_][A-Za-z0-9_]*=.*", "NAME=VALUE")
_volume = matching(rf"{_OBJECT_NAME}:/[^:]+", "CLAIM:/DIRECTORY")
_secret = matching(rf"{_OBJECT_NAME}:/[^:]+", "SECRET:/DIRECTORY")
_workers = matching(r"[1-9][0-9]{0,3}|cpu|gpu|xpu|auto", worker_count.EXPECTED)
_image = matching(r"[!-~]+", "an image's name")
_namespace = matching(_LABEL, "small letters, digits and dashes")

_flag = functools.partial(Flag, ours=True)
_repeatable = functools.partial(_flag, repeatable=True)

POD_FLAGS = (
    _flag("kind", "job, pytorchjob or trainjob", "KIND", values.one_of(*manifests.KINDS), "job"),
    _flag("image", "has reconvene, torch and the script", "IMAGE", _image),
    _flag("name", "of the job (default: from the script's)", "NAME", _job_name),
    _flag("namespace", "(default: kubectl's)", "NAME", _namespace),
    _flag("gpus", "for each pod, and so its number of workers", "N", values.whole_number),
    _flag("cpus", "for each pod", "QUANTITY", _quantity),
    _flag("memory", "for each pod", "QUANTITY", _quantity),
    _repeatable("env", "an environment variable for each pod; repeatable", "NAME=VALUE", _variable),
    _repeatable("volume", "a PersistentVolumeClaim to mount; repeatable", "CLAIM:DIRECTORY", _volume),
    _repeatable("secret", "a Secret to mount as files; repeatable", "SECRET:DIRECTORY", _secret),
    _flag("retries", "how often each pod may be made again", "N", values.whole_number, "6"),
    _flag("token-secret", "a Secret that exists, with the key `token`", "NAME", _object_name),
    _flag("runtime", "a TrainJob's", "NAME", _object_name, "torch-distributed"),
)
# The pods' names and the Secret take the place of these flags, or they are for other schedulers.
REFUSED = (
    *("node-rank", "master-addr", "master-port", "local-addr", "standalone", "token-file", "requeue"),
    *("hosts", "hostfile", "host-discovery-script", "ssh-port", "ssh-identity-file", "start-timeout"),
)
# The manifest writes these itself.
TAKEN_OVER = ("nnodes", "nproc-per-node", "health-port")
_PASSWORD_WOULD_SHOW = (
    "would stand in every pod's description; mount a file with --secret, and give password_file="
)


def main(argv: Sequence[str]) -> int:
    """Prints the manifest."""
    print(manifest(argv), end="")
    return 0


def manifest(argv: Sequence[str]) -> str:
    """Returns the YAML for a command line. Raises UsageError if its pods could not run."""
    for word in argv:
        if re.search("[\ud800-\udfff]", word):
            raise UsageError(f"{word[:200]!a} is not UTF-8, which is all that a manifest can hold")
    typed, command = FlagParser(
        "manifest",
        (*POD_FLAGS, *FLAGS),
        "SCRIPT [arguments]",
        "Write the YAML that runs a job on Kubernetes, for `kubectl apply -f -`.",
        "The other flags are those of `reconvene run`. SCRIPT is a path in the image.",
    ).read(argv)
    own = argparse.Namespace(**{flag.key: _pod_value(flag, getattr(typed, flag.key)) for flag in POD_FLAGS})
    options = argparse.Namespace(**{flag.key: flag.value(getattr(typed, flag.key), {}) for flag in FLAGS})
    words = {flag.name: _words(flag, getattr(typed, flag.key)) for flag in FLAGS}
    if not (command and own.image):
        raise UsageError("usage: reconvene manifest --image IMAGE [flags] SCRIPT [arguments]")
    if refused := [name for name in REFUSED if words[name]]:
        raise UsageError(f"--{refused[0]} has no place in a manifest")
    spec = job_spec(options, Command(command[0]))
    _check_rendezvous(own.kind, spec, names_backend=options.rdzv_backend is not None)
    variables = dict(each.split("=", 1) for each in own.env)
    if TOKEN_VARIABLE in variables:
        raise UsageError(f"--env cannot set {TOKEN_VARIABLE}; name your own Secret with --token-secret")
    if ETCD_PASSWORD_VARIABLE in variables:
        raise UsageError(f"--env {ETCD_PASSWORD_VARIABLE}= {_PASSWORD_WOULD_SHOW}")
    if options.health_port in (manifests.ENDPOINT_PORT, kubernetes.PYTORCHJOB_PORT, rendezvous.STATIC_PORT):
        raise UsageError(f"--health-port={options.health_port} is a port on which pods meet")
    claims, mounted_secrets = _mounts(own.volume, own.secret)
    passed = [word for name, each in words.items() if name not in TAKEN_OVER for word in each]
    resources = {"cpu": own.cpus, "memory": own.memory, "nvidia.com/gpu": own.gpus}
    name = own.name or _name_for(command[0], is_module=bool(options.module))
    job = manifests.KubernetesJob(
        name=name,
        namespace=own.namespace,
        image=own.image,
        min_nodes=spec.policy.min_nodes,
        max_nodes=spec.policy.max_nodes,
        # After `--` the script's words stay as they are, even if one of them is `--`.
        arguments=(*passed, "--", *command),
        names_endpoint=bool(options.rdzv_endpoint),
        is_dynamic=spec.policy.min_nodes < spec.policy.max_nodes or spec.rdzv_backend != "static",
        # Not the operators' `auto`, which without a CPU limit means every core of the machine.
        workers=checked(_workers, "--nproc-per-node", typed.nproc_per_node or str(own.gpus or 1)),
        variables=variables,
        resources={key: str(amount) for key, amount in resources.items() if amount},
        claims=claims,
        mounted_secrets=mounted_secrets,
        retries=own.retries,
        secret=own.token_secret or f"{name}-token",
        token=None if own.token_secret else _token(name, own.namespace),
        grace=math.ceil(shutdown_timeout(options.shutdown_timeout, variables)) + GRACE_MARGIN,
        health_port=options.health_port or manifests.HEALTH_PORT,
        runtime=own.runtime,
    )
    return manifests.as_yaml(own.kind, job)


def _token(name: str, namespace: str | None) -> str:
    """Returns the same token each time that this user writes this job, so that it can be applied again."""
    warnings: list[str] = []
    key = home_key(warnings) or secrets.token_bytes(32)
    for warning in warnings:
        say(warning)
    return sign(key, b"manifest", name.encode(), (namespace or "").encode()).hex()


def _pod_value(flag: Flag, typed: str | list[str] | None) -> object:
    if flag.repeatable:
        return [flag.value(text, {}) for text in typed or ()]
    return flag.value(flag.default if typed is None else typed, {})


def _words(flag: Flag, typed: str | list[str] | None) -> list[str]:
    """Returns a flag of `run` as the pods' command line is to have it."""
    texts = [typed] if isinstance(typed, str) else typed or []
    return [f"--{flag.name}={text}" if flag.metavar else f"--{flag.name}" for text in texts]


def _check_rendezvous(kind: str, spec: JobSpec, *, names_backend: bool) -> None:
    backend, endpoint, conf = spec.rdzv_backend, spec.rdzv_endpoint, spec.rdzv_conf
    is_range = spec.policy.min_nodes < spec.policy.max_nodes
    checked(values.one_of("static", "c10d", *etcd.BACKENDS), "--rdzv-backend", backend)
    if kind == "trainjob" and (is_range or backend != "static" or endpoint):
        raise UsageError("a TrainJob has a fixed size and its own endpoint; use --kind=job or pytorchjob")
    if backend in etcd.BACKENDS and not endpoint:
        raise UsageError(f"--rdzv-backend={backend} needs --rdzv-endpoint")
    if backend == "static" and (endpoint or (names_backend and is_range)):
        raise UsageError("a range of nodes, or an endpoint of your own, needs --rdzv-backend=c10d or etcd")
    if "password" in conf:
        raise UsageError(f"--rdzv-conf password= {_PASSWORD_WOULD_SHOW}")
    rendezvous.check_conf(conf)
    if backend in etcd.BACKENDS:
        etcd.members_and_tls(endpoint, conf)
        if ("user" in conf) != ("password_file" in conf):
            raise UsageError("--rdzv-conf user= and password_file= go together; mount the file with --secret")
    elif endpoint:
        rendezvous.parsed_endpoint(endpoint, rendezvous.C10D_PORT)


def _mounts(*kinds: Sequence[str]) -> list[dict[str, str]]:
    """Returns, for each kind of mount, the names by the folders that they are mounted on."""
    taken, mounts = {PurePosixPath(manifests.SHARED_MEMORY)}, [dict[str, str]() for _ in kinds]
    for texts, names in zip(kinds, mounts, strict=True):
        for name, folder in (text.split(":") for text in texts):
            if PurePosixPath(folder) in taken:
                raise UsageError(f"cannot mount {name} on {folder}, which has another mount")
            taken.add(PurePosixPath(folder))
            names[folder] = name
    return mounts


def _name_for(script: str, *, is_module: bool) -> str:
    stem = script if is_module else PurePosixPath(script).stem
    dashed = re.sub(r"[^a-z0-9]+", "-", stem.lower())
    return re.sub(r"^[^a-z]+", "", dashed)[:MAX_NAME].strip("-") or "train"
