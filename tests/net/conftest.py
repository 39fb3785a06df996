import asyncio
import contextlib

import pytest
import trustme

from reconvene.net import addresses
from reconvene.net.connections import serve
from reconvene.net.credentials import Credentials
from reconvene.net.handshake import load_tls


@pytest.fixture
def serving():
    @contextlib.asynccontextmanager
    async def serve_for_a_while(credentials=None, **options):
        """Yields the port, and a queue of the channels that shook hands."""
        accepted = asyncio.Queue()

        async def keep(channel):
            accepted.put_nowait(channel)
            await asyncio.Event().wait()

        listener = addresses.listen("127.0.0.1", 0)
        async with asyncio.TaskGroup() as tasks:
            server = tasks.create_task(serve(listener, b"job", credentials or Credentials(), keep, **options))
            yield listener.getsockname()[1], accepted
            server.cancel()
        await asyncio.gather(*(channel.wait_closed() for channel in accepted._queue))

    return serve_for_a_while


@pytest.fixture
def tls(tmp_path):
    authorities = {name: trustme.CA() for name in ("ours", "theirs")}

    def make(signer="ours", trusts="ours"):
        authorities[signer].issue_cert("node").private_key_and_cert_chain_pem.write_to_path(tmp_path / "node")
        authorities[trusts].cert_pem.write_to_path(tmp_path / "ca")
        return load_tls(str(tmp_path / "node"), None, str(tmp_path / "ca"))

    return make
