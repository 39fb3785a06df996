"""A job's books in etcd: two keys, each under a lease, changed by one transaction.

PREFIX/JOB/coordinator    lapses after the job's `silence`
PREFIX/JOB/job_state         lapses `RECORD_LIFE` after the last coordinator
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
from reconvene.membership import arbiter
from reconvene.membership.arbiter import Books, Office, Record
from reconvene.membership.knocker import RETRY
from reconvene.net.addresses import parse_ip
from reconvene.net.errors import NetworkError, Rejected, Unreachable
from reconvene.net.handshake import VERSION
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.etcd_gateway import Gateway, Json

T = TypeVar("T", Office, Record)

RECORD_LIFE = 7200
RECORD_RENEWAL = 60.0
MAC_SIZE = 32
# Long enough for two silent members to be passed over, or for a new leader.
OUTCOME_DEADLINE = 6.0


class EtcdArbiter:
    """One swap at a time."""

    def __init__(self, config: Rendezvous) -> None:
        assert config.etcd
        self._config = config
        self._gateway = Gateway(config.etcd)
        folder = f"{config.etcd.prefix}/{config.job_key.hex()[:32]}"
        self._keys = [_encoded(f"{folder}/{name}".encode()) for name in ("coordinator", "job_state")]
        self._office_lease = self._record_lease = ""
        self._record_renewed = -math.inf
        self._resolvers: dict[str, Resolver] = {}
        self._books = Books()

    async def swap(self, swap: arbiter.Swap) -> arbiter.Answer:
        """Whatever goes wrong is an answer too."""
        try:
            self._books = await self._swap(swap)
            return self._books
        except NetworkError as error:
            return arbiter.Unavailable(str(error), denied=isinstance(error, Rejected))
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            log.swallowed(error)
            return arbiter.Unavailable("its answer cannot be read")

    async def record_outcome(self, last: Record) -> str | None:
        """The members may have decided it without etcd. Returns what kept it from being recorded."""
        trouble = "no answer"
        with log.suppress(TimeoutError):
            async with asyncio.timeout(OUTCOME_DEADLINE):
                while self._books.lacks(last):
                    answer = await self.swap(arbiter.Swap(self._books, record=last, renews=True))
                    if isinstance(answer, arbiter.Unavailable):
                        trouble = answer.reason
                        await asyncio.sleep(RETRY)
                return None
        return trouble

    async def close(self) -> None:
        await self._gateway.close()

    @property
    def _own_address(self) -> str:
        return self._config.local_address or self._gateway.own_address

    async def _swap(self, swap: arbiter.Swap) -> Books:
        if swap.renews:
            await self._renew_leases(swap)
        office = swap.office and replace(swap.office, address=self._own_address)
        record = swap.record and replace(swap.record, address=self._own_address)
        writes = zip(self._keys, (office, record), (self._office_lease, self._record_lease), strict=True)
        transaction = {
            "compare": [
                {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}
                for key, revision in zip(self._keys, swap.seen.revisions, strict=True)
            ],
            "success": [
                {"request_put": {"key": key, "value": self._seal(key, value), "lease": lease}}
                for key, value, lease in writes
                if value
            ],
            "failure": [{"request_range": {"key": key}} for key in self._keys],
        }
        answer = await self._gateway.call("kv/txn", transaction)
        if not answer.get("succeeded"):
            return await self._resolved(self._read(answer))
        now, (of_office, of_record) = int(answer["header"]["revision"]), swap.seen.revisions
        revisions = (now if office else of_office, now if record else of_record)
        books = Books(office or swap.seen.office, record or swap.seen.record, revisions)
        return await self._resolved(books)

    async def _renew_leases(self, swap: arbiter.Swap) -> None:
        config = self._config
        # A job state does not wait for a renewal that the next refresh will make.
        if swap.office or not swap.record:
            self._office_lease = await self._renewed(self._office_lease, config.policy.heartbeat_timeout)
        is_due = time.monotonic() > self._record_renewed + RECORD_RENEWAL
        if (swap.record and not self._record_lease) or (is_due and self._record_lease):
            # It must outlast every node that is cut off, or one could go on from an old job state.
            life = max(RECORD_LIFE, 2 * config.timeouts.join)
            self._record_lease = await self._renewed(self._record_lease, life)
            self._record_renewed = time.monotonic()

    async def _renewed(self, lease: str, seconds: float) -> str:
        """This lease, or a new one if it has lapsed."""
        if lease and int((await self._gateway.call("lease/keepalive", {"ID": lease})).get("TTL", 0)) > 0:
            return lease
        return str((await self._gateway.call("lease/grant", {"TTL": min(math.ceil(seconds), 10**9)}))["ID"])

    def _read(self, answer: Json) -> Books:
        office, record = ((each["response_range"].get("kvs") or [{}])[0] for each in answer["responses"])
        if record.get("lease", "") != self._record_lease:
            self._record_lease, self._record_renewed = record.get("lease", ""), -math.inf
        revisions = (int(office.get("mod_revision", 0)), int(record.get("mod_revision", 0)))
        return Books(self._open(office, Office), self._open(record, Record), revisions)

    async def _resolved(self, books: Books) -> Books:
        """A node on a member's host may know itself only by the name that it was given for that member."""
        return Books(await self._with_ip(books.office), await self._with_ip(books.record), books.revisions)

    async def _with_ip(self, value: T | None) -> T | None:
        if value is None or parse_ip(value.address) or value.address == self._own_address:
            return value
        resolver = self._resolvers.setdefault(value.address, Resolver(value.address))
        with log.suppress(Unreachable):  # Calling it will say so.
            return replace(value, address=(await resolver.resolve())[0])
        return value

    def _seal(self, key: str, value: Office | Record) -> str:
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
