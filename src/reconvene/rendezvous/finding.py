"""Finds a job's coordinator, for someone who is no node of the job."""

import contextlib

from reconvene.membership import directory
from reconvene.membership.messages import EtcdState, EtcdTxn, EtcdUnavailable
from reconvene.net.addresses import Endpoint
from reconvene.net.connections import dial
from reconvene.net.credentials import Credentials
from reconvene.net.errors import Unreachable
from reconvene.net.handshake import DEADLINE
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.directory import SERVICE
from reconvene.rendezvous.endpoint import exchange_with

NO_SUCH_JOB = (
    "it knows no job with this --rdzv-id and key; give the job's token, or its script if it has no token "
    "and its nodes share no home"
)


async def find_coordinator(config: Rendezvous) -> Endpoint:
    """Returns where the coordinator listens. Raises NetworkError if that cannot be found out."""
    if not config.endpoint:
        return await _in_etcd(config)
    hosts = await Resolver(config.endpoint.host).resolve()
    with contextlib.closing(await dial(hosts, config.endpoint.port, SERVICE, Credentials())) as channel:
        answer = await exchange_with(
            channel, directory.Lookup(config.job_name, config.credentials.tags), DEADLINE
        )
    match answer:
        case directory.Redirect(str(address), port):
            return Endpoint(address, port)
        case directory.LoopbackOnly(host):
            raise Unreachable(f"that job keeps to loopback; ask on {host}")
    raise Unreachable(NO_SUCH_JOB)


async def _in_etcd(config: Rendezvous) -> Endpoint:
    from reconvene.rendezvous.etcd import EtcdClient  # Its library is optional, and slow to load.

    etcd = EtcdClient(config)
    try:
        answer = await etcd.transact(EtcdTxn(EtcdState()))
    finally:
        await etcd.close()
    if isinstance(answer, EtcdUnavailable):
        raise Unreachable(answer.error)
    last = answer.state.job_state if answer.state else None
    if last and last.outcome and (not answer.leader or answer.leader.run == last.run):
        raise Unreachable(
            f"that job has ended with status {last.outcome.status}. {last.outcome.reason}".rstrip()
        )
    if not answer.leader:
        raise Unreachable(NO_SUCH_JOB)
    return Endpoint(answer.leader.address, answer.leader.port)
