"""A job's two keys in etcd. Each is under a lease of its own, and one transaction changes both.

PREFIX/JOB/coordinator    the LeaderKey, which lapses after the heartbeat timeout
PREFIX/JOB/state          the StateKey, which lapses `STATE_LIFE` after the last coordinator

Jobs with one id and no token have the same names, whatever their keys. So nodes that share no key are told,
and do not quietly train as two jobs.
"""

import asyncio
import base64
import math
import time
import zlib
from typing import TypeVar

from msgspec.structs import replace

from reconvene import log
from reconvene.membership.discovery import ANSWER_MARGIN, BACKEND_RETRY
from reconvene.membership.messages import EtcdResult, EtcdState, EtcdTxn, EtcdUnavailable, LeaderKey, StateKey
from reconvene.net.addresses import parse_ip
from reconvene.net.credentials import OTHER_KEY
from reconvene.net.errors import NetworkError, Rejected, Unreachable
from reconvene.net.resolver import Resolver
from reconvene.rendezvous import etcd_values
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.etcd_gateway import EtcdGateway, Json
from reconvene.rendezvous.etcd_values import KeyVersion

T = TypeVar("T", LeaderKey, StateKey)

STATE_LIFE = 7200
STATE_RENEWAL = 60.0
# It is long enough to pass over two silent members of etcd, or for them to elect a new leader.
OUTCOME_DEADLINE = 6.0


class EtcdClient:
    """Runs a job's transactions, one at a time. It seals what it writes, and believes nothing else."""

    def __init__(self, config: Rendezvous) -> None:
        assert config.etcd
        self._config = config
        self._gateway = EtcdGateway(config.etcd)
        prefix = f"{config.etcd.prefix}/{config.job_name.hex()[:32]}"
        self._versions = [KeyVersion(f"{prefix}/{name}") for name in ("coordinator", "state")]
        self._key_names = [_encoded(each.name.encode()) for each in self._versions]
        self._has_run = False
        self._foreign = (False, False)  # Whether each key, when last read, had a value that we cannot open.
        self._foreign_since = 0.0
        self._leader_lease = self._state_lease = ""
        self._state_renewed_at = -math.inf
        self._resolvers: dict[str, Resolver] = {}
        self._seen = EtcdState()

    async def transact(self, txn: EtcdTxn, *, has_run: bool = False) -> EtcdResult:
        """Returns the keys as they are after the transaction. Whatever goes wrong is an answer too."""
        self._has_run |= has_run
        try:
            self._seen = await self._transact(txn)
            return self._seen
        except NetworkError as error:
            log.swallowed(error)
            return EtcdUnavailable(str(error), denied=isinstance(error, Rejected))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            log.swallowed(error)
            return EtcdUnavailable("its answer cannot be read")

    async def record_outcome(self, last: StateKey) -> str | None:
        """Records the last job state, which may have been decided without etcd. Returns the error, if any."""
        trouble = "no answer"
        with log.suppress(TimeoutError):
            async with asyncio.timeout(OUTCOME_DEADLINE):
                while self._seen.lacks(last.job_state):
                    answer = await self.transact(EtcdTxn(self._seen, state=last, renews=True))
                    if isinstance(answer, EtcdUnavailable):
                        trouble = answer.error
                        await asyncio.sleep(BACKEND_RETRY)
                return None
        return trouble

    async def close(self) -> None:
        """Closes the connection to etcd."""
        await self._gateway.close()

    @property
    def _own_address(self) -> str:
        return self._config.local_address or self._gateway.own_address

    async def _transact(self, txn: EtcdTxn) -> EtcdState:
        if txn.renews:
            await self._renew_leases(txn)
        leader = txn.leader and replace(txn.leader, address=self._own_address)
        state = txn.state and replace(txn.state, address=self._own_address)
        leases, revisions = (self._leader_lease, self._state_lease), list(txn.seen.revisions)
        values = {index: value for index, value in enumerate((leader, state)) if value}

        async def write(data: dict[int, bytes]) -> Json | None:
            """Writes to these keys if neither has changed. Otherwise it returns what they hold."""
            names = self._key_names
            transaction = {
                "compare": [
                    {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}
                    for key, revision in zip(names, revisions, strict=True)
                ],
                "success": [
                    {"request_put": {"key": names[index], "value": _encoded(each), "lease": leases[index]}}
                    for index, each in data.items()
                ],
                "failure": [{"request_range": {"key": key}} for key in names],
            }
            answer = await self._gateway.call("kv/txn", transaction)
            if not answer.get("succeeded"):
                return answer
            for index in data:
                revisions[index], written = int(answer["header"]["revision"]), self._versions[index].next()
                self._versions[index] = written._replace(created=written.created or revisions[index])
            return None

        # A value is sealed with the revision that created its key, so a new key is first made empty.
        empty = {index: b"" for index in values if not revisions[index]}
        found = await write(empty) if empty else None
        found = found or await write({index: self._seal(index, value) for index, value in values.items()})
        if found:
            return await self._resolved(self._read(found))
        keys = EtcdState(leader or txn.seen.leader, state or txn.seen.state, (revisions[0], revisions[1]))
        return await self._resolved(keys)

    async def _renew_leases(self, txn: EtcdTxn) -> None:
        config = self._config
        # A job state does not wait for a renewal that the next refresh will make.
        if txn.leader or not txn.state:
            self._leader_lease = await self._renewed(self._leader_lease, config.policy.heartbeat_timeout)
        is_due = time.monotonic() > self._state_renewed_at + STATE_RENEWAL
        if (txn.state and not self._state_lease) or (is_due and self._state_lease):
            # It must outlast every node that is cut off, or one could go on from an old job state.
            life = max(STATE_LIFE, 2 * config.timeouts.join)
            self._state_lease = await self._renewed(self._state_lease, life)
            self._state_renewed_at = time.monotonic()

    async def _renewed(self, lease: str, seconds: float) -> str:
        """Renews a lease and returns it, or a new one if it has lapsed."""
        if lease and int((await self._gateway.call("lease/keepalive", {"ID": lease})).get("TTL", 0)) > 0:
            return lease
        return str((await self._gateway.call("lease/grant", {"TTL": min(math.ceil(seconds), 10**9)}))["ID"])

    def _read(self, answer: Json) -> EtcdState:
        leader, state = ((each["response_range"].get("kvs") or [{}])[0] for each in answer["responses"])
        if state.get("lease", "") != self._state_lease:
            self._state_lease, self._state_renewed_at = state.get("lease", ""), -math.inf
        revisions = (int(leader.get("mod_revision", 0)), int(state.get("mod_revision", 0)))
        self._versions = [
            KeyVersion(known.name, int(stored.get("create_revision", 0)), int(stored.get("version", 0)))
            for known, stored in zip(self._versions, (leader, state), strict=True)
        ]
        keys = EtcdState(self._open(0, leader, LeaderKey), self._open(1, state, StateKey), revisions)
        foreign = (bool(leader.get("value") and not keys.leader), bool(state.get("value") and not keys.state))
        if foreign != self._foreign:
            self._foreign, self._foreign_since = foreign, time.monotonic()
        if any(foreign):
            self._check_foreign(keys.leader)
        return keys

    def _check_foreign(self, leader: LeaderKey | None) -> None:
        """Raises for values that we cannot open, unless they are an ended job's, which we may write over."""
        is_live, _ = self._foreign
        if not self._config.credentials.are_found or self._has_run:
            name = self._versions[0 if is_live else 1].name
            raise Rejected(
                f"the key {name} was not written by this job, or not by this version of reconvene; "
                "delete it, or change --rdzv-id"
            )
        # By then a job that has ended has lost its leader key, and one that runs has a new leader.
        patience = self._config.policy.heartbeat_timeout + 2 * ANSWER_MARGIN
        is_settled = time.monotonic() > self._foreign_since + patience
        if is_live or (leader and leader.run):
            raise (Rejected if is_settled else Unreachable)(f"a job with this id is there, but {OTHER_KEY}")
        if not (leader or is_settled):
            raise Unreachable("it has a record of a job with this id and another key, which may still run")

    async def _resolved(self, keys: EtcdState) -> EtcdState:
        """Resolves the addresses, as a node on one of etcd's hosts may know itself only by name."""
        return EtcdState(await self._with_ip(keys.leader), await self._with_ip(keys.state), keys.revisions)

    async def _with_ip(self, value: T | None) -> T | None:
        if value is None or parse_ip(value.address) or value.address == self._own_address:
            return value
        resolver = self._resolvers.setdefault(value.address, Resolver(value.address))
        with log.suppress(Unreachable):  # Calling it will say so.
            return replace(value, address=(await resolver.resolve())[0])
        return value

    def _seal(self, index: int, value: LeaderKey | StateKey) -> bytes:
        return etcd_values.seal(value, self._versions[index].next(), self._config.credentials)

    def _open(self, index: int, stored: Json, kind: type[T]) -> T | None:
        sealed = base64.b64decode(stored.get("value", ""))
        return (
            etcd_values.unseal(sealed, kind, self._versions[index], self._config.credentials)
            if sealed
            else None
        )


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
