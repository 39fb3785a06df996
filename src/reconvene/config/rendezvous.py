"""Reads the rendezvous flags, in their static, c10d, etcd and standalone forms."""

import functools
import uuid
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from reconvene.config import etcd, values
from reconvene.config.credentials import credentials, with_keys
from reconvene.constants import DEFAULT_JOB_ID, HEARTBEAT
from reconvene.errors import UsageError, checked
from reconvene.membership.clock import default_heartbeat_timeout
from reconvene.membership.model import Timeouts
from reconvene.net.addresses import Endpoint, is_link_local, is_loopback, parse_endpoint
from reconvene.rendezvous.config import Rendezvous
from reconvene.spec import JobSpec
from reconvene.text import count

T = TypeVar("T")

C10D_PORT = 29400
STATIC_PORT = 29500
STATIC_JOIN_TIMEOUT = 900.0
TORCHRUN_KEEP_ALIVE_INTERVAL, TORCHRUN_KEEP_ALIVE_ATTEMPTS = 5.0, 3.0
HONOURED_KEYS = (
    *("join_timeout", "timeout", "last_call_timeout", "close_timeout"),
    *("keep_alive_interval", "keep_alive_max_attempt", "is_host", "store_type"),
)
KEYS_WITHOUT_EFFECT = ("heartbeat_timeout", "read_timeout", "cas_backoff_max_seconds")


def resolve_rendezvous(
    spec: JobSpec, variables: Mapping[str, str], warnings: list[str]
) -> tuple[Rendezvous, Endpoint | None]:
    """Returns how this node finds the others, and where a static one-node job is to have its store."""
    conf = spec.rdzv_conf
    low, high = spec.policy.min_nodes, spec.policy.max_nodes
    static = spec.rdzv_backend == "static" and not spec.standalone
    times, secrets = timeouts(conf, static), credentials(spec, variables)
    job_id = spec.policy.job_id or DEFAULT_JOB_ID
    silence = _heartbeat_timeout(conf) or default_heartbeat_timeout(high)
    policy = replace(spec.policy, job_id=job_id, heartbeat_timeout=silence)
    one_node = replace(policy, min_nodes=1, max_nodes=1)

    on_etcd = spec.rdzv_backend in etcd.BACKENDS
    known = HONOURED_KEYS + KEYS_WITHOUT_EFFECT + (etcd.KEYS if on_etcd else ())
    if unknown := [key for key in conf if key not in known]:
        # A comma in a password makes the rest of it look like a key.
        named = count(len(unknown), "unknown key") if "password" in conf else ", ".join(unknown)
        warnings.append(f"--rdzv-conf: ignoring {named}")
    if spec.node_rank and not static:
        warnings.append("--node-rank is ignored: only --rdzv-backend=static takes it")
    if static and spec.node_rank >= high:
        raise UsageError(f"--node-rank={spec.node_rank} must be less than --nnodes={high}")

    implicitly_alone = static and high == 1 and not spec.rdzv_endpoint and spec.master_port is None
    if spec.standalone and low > 1:
        raise UsageError(f"--standalone means one node, but --nnodes asks for at least {low}")
    if spec.standalone or implicitly_alone:
        return Rendezvous(replace(one_node, job_id=str(uuid.uuid4())), timeouts=times), None

    if on_etcd and high > 1:
        cluster = etcd.etcd(spec.rdzv_endpoint, conf, variables)
        _refuse_link_local(*(member.host for member in cluster.members), spec.local_addr)
        return Rendezvous(
            policy=replace(policy, uses_etcd=True),
            etcd=cluster,
            local_address=spec.local_addr,
            timeouts=times,
            credentials=with_keys(secrets, spec, warnings, on_etcd=True),
        ), None
    endpoint = _static_endpoint(spec) if static else _dynamic_endpoint(spec, alone=high == 1)
    if high == 1 or endpoint is None or (endpoint.port == 0 and low == 1 and not static):
        return Rendezvous(one_node, timeouts=times), endpoint if static else None
    if endpoint.port == 0:
        raise UsageError(f"the other nodes cannot find the endpoint {endpoint}; give it a port")
    local_address = None if is_loopback(endpoint.host) else spec.local_addr
    _refuse_link_local(endpoint.host, local_address)
    if static and low < high:
        warnings.append(
            f"the static form waits for all {high} nodes; --rdzv-backend=c10d can start with {low}"
        )
    return Rendezvous(
        policy=replace(policy, min_nodes=high) if static else policy,
        endpoint=endpoint,
        node_rank=spec.node_rank if static else None,
        local_address=local_address,
        hosts_endpoint=_key(conf, "is_host", values.boolean),
        timeouts=times,
        credentials=with_keys(secrets, spec, warnings, on_etcd=False),
    ), None


def check_conf(conf: Mapping[str, str]) -> None:
    """Checks the values in --rdzv-conf, for a job that is to run elsewhere."""
    timeouts(conf, static=False)
    _heartbeat_timeout(conf)
    _key(conf, "is_host", values.boolean)
    _key(conf, "store_type", values.one_of("tcp"))


def _refuse_link_local(*hosts: str | None) -> None:
    """Refuses addresses with a zone. Nodes pass addresses on, and a zone has meaning on one host only."""
    for host in hosts:
        if host and is_link_local(host):
            raise UsageError(
                f"nodes cannot meet at {host}, which is link-local or has a zone; "
                "give an IPv4 address, or an IPv6 one that needs no zone, such as one in fd00::/8"
            )


def _static_endpoint(spec: JobSpec) -> Endpoint:
    if spec.rdzv_endpoint:
        return parsed_endpoint(spec.rdzv_endpoint, None)
    return Endpoint(spec.master_addr, STATIC_PORT if spec.master_port is None else spec.master_port)


def _dynamic_endpoint(spec: JobSpec, *, alone: bool) -> Endpoint | None:
    backend = spec.rdzv_backend
    if backend not in ("c10d", *etcd.BACKENDS):
        raise UsageError(f"--rdzv-backend={backend!r}: expected static, c10d, etcd or etcd-v2")
    in_a_file = _key(spec.rdzv_conf, "store_type", values.one_of("tcp", "file")) == "file"
    if backend == "c10d" and not in_a_file:
        return parsed_endpoint(spec.rdzv_endpoint, C10D_PORT)
    if alone:
        return None
    raise UsageError("--rdzv-conf store_type=file is not supported; give one node's address as the endpoint")


def parsed_endpoint(text: str, default_port: int | None) -> Endpoint:
    """Reads --rdzv-endpoint. Without a default port, it must have one."""
    return checked(functools.partial(parse_endpoint, default_port=default_port), "--rdzv-endpoint", text)


def _key(conf: Mapping[str, str], key: str, parse: Callable[[str], T]) -> T | None:
    return checked(parse, f"--rdzv-conf {key}", conf[key]) if key in conf else None


def timeouts(conf: Mapping[str, str], static: bool) -> Timeouts:
    """Returns the timeouts that --rdzv-conf sets, with the defaults for the rest."""
    default = Timeouts()
    join, timeout = (_key(conf, key, values.positive_number) for key in ("join_timeout", "timeout"))
    return Timeouts(
        join=join or timeout or (STATIC_JOIN_TIMEOUT if static else default.join),
        last_call=_key(conf, "last_call_timeout", values.seconds),
        close=_key(conf, "close_timeout", values.positive_number) or default.close,
    )


def _heartbeat_timeout(conf: Mapping[str, str]) -> float | None:
    interval = _key(conf, "keep_alive_interval", values.positive_number)
    attempts = _key(conf, "keep_alive_max_attempt", values.positive_number)
    if not (interval or attempts):
        return None
    interval, attempts = interval or TORCHRUN_KEEP_ALIVE_INTERVAL, attempts or TORCHRUN_KEEP_ALIVE_ATTEMPTS
    return max(interval * attempts, 3 * HEARTBEAT)
