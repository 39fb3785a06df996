"""Where a job's coordinator is, for someone who is no node of the job."""

import contextlib

from reconvene.membership import arbiter, directory
from reconvene.net.addresses import Endpoint
from reconvene.net.connections import dial
from reconvene.net.errors import Unreachable
from reconvene.net.handshake import DEADLINE, Credentials
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.directory import SERVICE
from reconvene.rendezvous.endpoint import exchange_with

NO_SUCH_JOB = "it knows no job with this --rdzv-id and token"


async def find_coordinator(config: Rendezvous) -> Endpoint:
    """Raises WireError."""
    if not config.endpoint:
        return await _in_etcd(config)
    hosts = await Resolver(config.endpoint.host).resolve()
    with contextlib.closing(await dial(hosts, config.endpoint.port, SERVICE, Credentials())) as channel:
        try:
            answer = await exchange_with(channel, directory.Lookup(config.job_key), DEADLINE)
        except TimeoutError:
            raise Unreachable(f"no answer within {DEADLINE:g} s") from None
    match answer:
        case directory.Elsewhere(str(address), port):
            return Endpoint(address, port)
        case directory.Confined(host):
            raise Unreachable(f"that job keeps to loopback; ask on {host}")
    raise Unreachable(NO_SUCH_JOB)


async def _in_etcd(config: Rendezvous) -> Endpoint:
    from reconvene.rendezvous.etcd import EtcdArbiter  # Its library is optional, and slow to load.

    etcd = EtcdArbiter(config)
    try:
        answer = await etcd.swap(arbiter.Swap(arbiter.Books()))
    finally:
        await etcd.close()
    if isinstance(answer, arbiter.Unavailable):
        raise Unreachable(answer.reason)
    last = answer.record.job_state if answer.record else None
    if last and last.outcome and (not answer.office or answer.office.run == last.run):
        raise Unreachable(
            f"that job has ended with status {last.outcome.status}. {last.outcome.reason}".rstrip()
        )
    if not answer.office:
        raise Unreachable(NO_SUCH_JOB)
    return Endpoint(answer.office.address, answer.office.port)
