"""`reconvene manifest`: from the flags of `run`, and a few about pods, to YAML."""

import argparse
import math
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from reconvene.cli import grammar
from reconvene.cli.flags import FLAGS
from reconvene.cli.grammar import Flag
from reconvene.config import etcd, rendezvous, values
from reconvene.config.node import shutdown_timeout
from reconvene.config.values import checked
from reconvene.constants import MAX_WORKERS
from reconvene.errors import UsageError
from reconvene.schedulers import kubernetes, manifests
from reconvene.spec import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE

# Leaves room for the longest suffix, a TrainJob's, within the 63 characters of a host's name.
MAX_NAME = 45
# After the workers' grace, the agent needs a little to say goodbye.
GRACE_MARGIN = 15


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return parse


_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_OBJECT_NAME = rf"(?=.{{1,253}}(:|$)){_LABEL}(\.{_LABEL})*"
_job_name = _matching(
    rf"[a-z]([-a-z0-9]{{0,{MAX_NAME - 2}}}[a-z0-9])?",
    f"up to {MAX_NAME} small letters, digits and dashes, from a letter to a letter or digit",
)
_object_name = _matching(_OBJECT_NAME, "a name of small letters, digits, dashes and dots")
_quantity = _matching(
    r"[0-9]{1,15}(\.[0-9]{1,9})?(m|[kMGTP]|[KMGTP]i)?", "a quantity such as 4, 500m or 32Gi"
)
_variable = _matching(r"(?s)[A-Za-z_][A-Za-z0-9_]*=.*", "NAME=VALUE")
_volume = _matching(rf"{_OBJECT_NAME}:/[^:]+", "CLAIM:/FOLDER")
_secret = _matching(rf"{_OBJECT_NAME}:/[^:]+", "SECRET:/FOLDER")
_workers = _matching(
    r"[1-9][0-9]{0,3}|cpu|gpu|xpu|auto", f"a number from 1 to {MAX_WORKERS}, cpu, gpu, xpu or auto"
)

OWN_FLAGS = tuple(
    replace(flag, ours=True)
    for flag in (
        Flag("kind", "job, pytorchjob or trainjob", "KIND", values.one_of(*manifests.KINDS), "job"),
        Flag(
            "image", "has reconvene, torch and the script", "IMAGE", _matching(r"[!-~]+", "an image's name")
        ),
        Flag("name", "of the job (default: from the script's)", "NAME", _job_name),
        Flag(
            "namespace", "(default: kubectl's)", "NAME", _matching(_LABEL, "small letters, digits and dashes")
        ),
        Flag("gpus", "for each pod, and so its number of workers", "N", values.whole_number),
        Flag("cpus", "for each pod", "QUANTITY", _quantity),
        Flag("memory", "for each pod", "QUANTITY", _quantity),
        Flag("env", "a variable for each pod; repeatable", "NAME=VALUE", _variable, many=True),
        Flag("volume", "a PersistentVolumeClaim to mount; repeatable", "CLAIM:FOLDER", _volume, many=True),
        Flag("secret", "a Secret to mount as files; repeatable", "SECRET:FOLDER", _secret, many=True),
        Flag("retries", "how often each pod may be made again", "N", values.whole_number, "6"),
        Flag("token-secret", "a Secret that exists, with the key `token`", "NAME", _object_name),
        Flag("runtime", "a TrainJob's", "NAME", _object_name, "torch-distributed"),
    )
)
# The pods' names and the Secret settle these, or they belong to other schedulers.
REFUSED = (
    *("node-rank", "master-addr", "master-port", "local-addr", "standalone", "token-file", "requeue"),
    *("hosts", "hostfile", "host-discovery-script", "ssh-port", "ssh-identity-file", "start-timeout"),
)
TAKEN_OVER = ("nnodes", "nproc-per-node", "health-port")
_IN_THE_OPEN = "would stand in every pod's description; mount a file with --secret, and give password_file="
BLURB = grammar.CommandHelp(
    "manifest",
    "Write the YAML that runs a job on Kubernetes, for `kubectl apply -f -`.",
    "The flags from --nnodes on are those of `reconvene run`. SCRIPT is a path in the image.",
)


def manifest(argv: Sequence[str]) -> str:
    for word in argv:
        if re.search("[\ud800-\udfff]", word):
            raise UsageError(f"{word[:200]!a} is not UTF-8, which is all that a manifest can hold")
    typed, command = grammar.read((*OWN_FLAGS, *FLAGS), argv, BLURB)
    own = argparse.Namespace(**{flag.key: _value(flag, getattr(typed, flag.key)) for flag in OWN_FLAGS})
    words = {flag.name: grammar.words_for(flag, getattr(typed, flag.key)) for flag in FLAGS}
    options, _ = grammar.parse(FLAGS, [word for each in words.values() for word in each], {})
    if not (command and own.image):
        raise UsageError("usage: reconvene manifest --image IMAGE [flags] SCRIPT [arguments]")
    if refused := [name for name in REFUSED if words[name]]:
        raise UsageError(f"--{refused[0]} has no place in a manifest")
    _check_rendezvous(own.kind, options, is_chosen=bool(words["rdzv-backend"]))
    variables = dict(each.split("=", 1) for each in own.env)
    if TOKEN_VARIABLE in variables:
        raise UsageError(f"--env cannot set {TOKEN_VARIABLE}; name your own Secret with --token-secret")
    if ETCD_PASSWORD_VARIABLE in variables:
        raise UsageError(f"--env {ETCD_PASSWORD_VARIABLE}= {_IN_THE_OPEN}")
    if options.health_port in (manifests.ENDPOINT_PORT, kubernetes.PYTORCHJOB_PORT, rendezvous.STATIC_PORT):
        raise UsageError(f"--health-port={options.health_port} is a port on which pods meet")
    claims, mounted_secrets = _mounts(own.volume, own.secret)
    passed = [word for name, each in words.items() if name not in TAKEN_OVER for word in each]
    resources = {"cpu": own.cpus, "memory": own.memory, "nvidia.com/gpu": own.gpus}
    name = own.name or _name_for(command[0], is_module=bool(options.module))
    job = manifests.Job(
        name=name,
        namespace=own.namespace,
        image=own.image,
        min_nodes=options.nnodes[0],
        max_nodes=options.nnodes[1],
        # After `--` the script's words stay as they are, even if one of them is `--`.
        arguments=(*passed, "--", *command),
        names_endpoint=bool(options.rdzv_endpoint),
        is_dynamic=options.nnodes[0] < options.nnodes[1] or options.rdzv_backend != "static",
        # Not the operators' `auto`, which without a CPU limit means every core of the machine.
        workers=checked(_workers, "--nproc-per-node", typed.nproc_per_node or str(own.gpus or 1)),
        variables=variables,
        resources={key: str(amount) for key, amount in resources.items() if amount},
        claims=claims,
        mounted_secrets=mounted_secrets,
        retries=int(own.retries),
        secret=own.token_secret or f"{name}-token",
        token=None if own.token_secret else secrets.token_hex(32),
        grace=math.ceil(shutdown_timeout(options.shutdown_timeout, variables)) + GRACE_MARGIN,
        health_port=options.health_port or manifests.HEALTH_PORT,
        runtime=own.runtime,
    )
    return manifests.as_yaml(own.kind, job)


def _value(flag: Flag, typed: str | list[str] | None) -> object:
    if flag.many:
        return [checked(flag.parse, f"--{flag.name}", text) for text in typed or ()]
    return flag.default if typed is None else checked(flag.parse, f"--{flag.name}", str(typed))


def _check_rendezvous(kind: str, options: argparse.Namespace, *, is_chosen: bool) -> None:
    (low, high), backend = options.nnodes, options.rdzv_backend
    checked(values.one_of("static", "c10d", *etcd.BACKENDS), "--rdzv-backend", backend)
    if kind == "trainjob" and (low < high or backend != "static" or options.rdzv_endpoint):
        raise UsageError("a TrainJob has a fixed size and its own endpoint; use --kind=job or pytorchjob")
    if backend in etcd.BACKENDS and not options.rdzv_endpoint:
        raise UsageError(f"--rdzv-backend={backend} needs --rdzv-endpoint")
    if backend == "static" and (options.rdzv_endpoint or (is_chosen and low < high)):
        raise UsageError("a range of nodes, or an endpoint of your own, needs --rdzv-backend=c10d or etcd")
    if "password" in options.rdzv_conf:
        raise UsageError(f"--rdzv-conf password= {_IN_THE_OPEN}")
    rendezvous.check_conf(options.rdzv_conf)
    if backend in etcd.BACKENDS:
        etcd.members_and_tls(options.rdzv_endpoint, options.rdzv_conf)
        if ("user" in options.rdzv_conf) != ("password_file" in options.rdzv_conf):
            raise UsageError("--rdzv-conf user= and password_file= go together; mount the file with --secret")
    elif options.rdzv_endpoint:
        rendezvous.parsed_endpoint(options.rdzv_endpoint, rendezvous.C10D_PORT)


def _mounts(*kinds: Sequence[str]) -> list[dict[str, str]]:
    """Of each kind, the names by their folders."""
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
    return re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", stem.lower()))[:MAX_NAME].strip("-") or "train"
