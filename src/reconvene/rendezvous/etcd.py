"""A job's two keys in etcd. Each is under a lease of its own, and one transaction changes both.

PREFIX/JOB/coordinator    the LeaderKey, which lapses after the heartbeat timeout
PREFIX/JOB/state          the StateKey, which lapses `STATE_LIFE` after the last coordinator
"""

import asyncio
import base64
import hmac
import math
import time
import zlib
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.membership.discovery import BACKEND_RETRY
from reconvene.membership.messages import EtcdResult, EtcdState, EtcdTxn, EtcdUnavailable, LeaderKey, StateKey
from reconvene.net.addresses import parse_ip
from reconvene.net.errors import NetworkError, Rejected, Unreachable
from reconvene.net.handshake import VERSION
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.etcd_gateway import EtcdGateway, Json

T = TypeVar("T", LeaderKey, StateKey)

STATE_LIFE = 7200
STATE_RENEWAL = 60.0
MAC_SIZE = 32
# It is long enough to pass over two silent members of etcd, or for them to elect a new leader.
OUTCOME_DEADLINE = 6.0


class EtcdClient:
    """Runs a job's transactions, one at a time. It signs what it writes, and believes nothing else."""

    def __init__(self, config: Rendezvous) -> None:
        assert config.etcd
        self._config = config
        self._gateway = EtcdGateway(config.etcd)
        prefix = f"{config.etcd.prefix}/{config.job_key.hex()[:32]}"
        self._key_names = [_encoded(f"{prefix}/{name}".encode()) for name in ("coordinator", "state")]
        self._leader_lease = self._state_lease = ""
        self._state_renewed_at = -math.inf
        self._resolvers: dict[str, Resolver] = {}
        self._seen = EtcdState()

    async def transact(self, txn: EtcdTxn) -> EtcdResult:
        """Returns the keys as they are after the transaction. Whatever goes wrong is an answer too."""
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
        writes = zip(self._key_names, (leader, state), (self._leader_lease, self._state_lease), strict=True)
        transaction = {
            "compare": [
                {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}
                for key, revision in zip(self._key_names, txn.seen.revisions, strict=True)
            ],
            "success": [
                {"request_put": {"key": key, "value": self._seal(key, value), "lease": lease}}
                for key, value, lease in writes
                if value
            ],
            "failure": [{"request_range": {"key": key}} for key in self._key_names],
        }
        answer = await self._gateway.call("kv/txn", transaction)
        if not answer.get("succeeded"):
            return await self._resolved(self._read(answer))
        now, (leader_revision, state_revision) = int(answer["header"]["revision"]), txn.seen.revisions
        revisions = (now if leader else leader_revision, now if state else state_revision)
        keys = EtcdState(leader or txn.seen.leader, state or txn.seen.state, revisions)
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
        return EtcdState(self._open(leader, LeaderKey), self._open(state, StateKey), revisions)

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

    def _seal(self, key: str, value: LeaderKey | StateKey) -> str:
        data = bytes([VERSION]) + msgspec.msgpack.encode(value)
        return _encoded(self._config.credentials.sign(key.encode(), data) + data)

    def _open(self, stored: Json, kind: type[T]) -> T | None:
        if not stored:
            return None
        sealed = base64.b64decode(stored.get("value", ""))
        mac, data = sealed[:MAC_SIZE], sealed[MAC_SIZE:]
        name = base64.b64decode(stored["key"]).decode()
        if not hmac.compare_digest(mac, self._config.credentials.sign(stored["key"].encode(), data)):
            raise Rejected(f"the key {name} was not written by this job; delete it, or change --rdzv-id")
        if data[0] != VERSION:
            raise Rejected(f"the key {name} is from another version of reconvene; change --rdzv-id")
        return msgspec.msgpack.decode(data[1:], type=kind)


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
