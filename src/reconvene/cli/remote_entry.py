"""The entry of an agent that a driver starts: from its mission to its configuration."""

import dataclasses
import os
import sys

from msgspec.structs import replace

from reconvene.cli import grammar
from reconvene.cli.flags import FLAGS
from reconvene.cli.run import configure
from reconvene.config import etcd
from reconvene.config.node import NodeConfig
from reconvene.net.addresses import Endpoint
from reconvene.spec import TOKEN_VARIABLE
from reconvene.ssh import remote_main
from reconvene.ssh.protocol import RemoteSpec

HOROVODS_PREFIX = "[${rank}]<${stream}>:"


def main() -> None:
    sys.exit(remote_main.serve(_configure))


def _configure(mission: RemoteSpec) -> NodeConfig:
    variables = {**os.environ, TOKEN_VARIABLE: mission.token}
    if mission.horovod:
        variables = {name: value for name, value in variables.items() if not name.startswith("PET_")}
    config = configure(mission.argv, variables, **_overrides(mission, variables))
    meeting = dataclasses.replace(
        config.rendezvous,
        policy=replace(config.rendezvous.policy, **mission.policy),
        # One command waits for all hosts, and takes the first agent's success for the job's.
        timeouts=replace(config.rendezvous.timeouts, **mission.timeouts, exit_barrier=None),
    )
    spec = dataclasses.replace(
        config.spec, host_order=mission.order, first_local_rank=mission.first_local_rank
    )
    config = dataclasses.replace(config, rendezvous=meeting, spec=spec)
    if not mission.horovod:
        return config
    command, spec = (
        dataclasses.replace(config.command, is_literal=True),
        dataclasses.replace(spec, horovod_host=mission.host),
    )
    return dataclasses.replace(config, command=command, spec=spec, prefix_template=HOROVODS_PREFIX)


def _overrides(mission: RemoteSpec, variables: dict[str, str]) -> dict[str, object]:
    """Of the user's flags."""
    # All agents start at once, and one that is late joins all the same.
    options, _ = grammar.parse(FLAGS, mission.argv, variables)
    conf = {"last_call_timeout": "0", **options.rdzv_conf}
    overrides: dict[str, object] = {
        "nnodes": tuple(mission.nnodes),
        "rdzv_backend": options.rdzv_backend if options.rdzv_backend in etcd.BACKENDS else "c10d",
        "rdzv_id": mission.job_id,
        "rdzv_conf": conf,
        "token_file": None,
        "local_addr": None,
    }
    if mission.slots:
        overrides["nproc_per_node"] = str(mission.slots)
    if mission.port:
        overrides["rdzv_endpoint"] = str(Endpoint(remote_main.address_of_driver(mission), mission.port))
        conf["is_host"] = "0"
    return overrides
