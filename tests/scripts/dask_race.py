"""Usage: dask_race.py ours|plain PROTOCOL CYCLES SEED

Starts and closes clusters. In each, the scheduler closes, or hangs up on the client, within 5 ms of the
client's own close. Each cycle ends with a line on standard error, so that all before it is that cycle's.
"""

import contextlib
import random
import sys
import time
import traceback

import distributed

import reconvene.dask


def lie_in_wait(client_id, delay, whole, dask_scheduler):
    def close():
        stream = dask_scheduler.client_comms.get(client_id)
        return dask_scheduler.close() if whole else stream and stream.comm and stream.comm.close()

    dask_scheduler.stream_handlers["strike"] = lambda **_: dask_scheduler.loop.call_later(delay, close)


@contextlib.contextmanager
def plain(workers, protocol):
    options = {"n_workers": workers, "protocol": protocol, "host": "127.0.0.1", "dashboard_address": ":0"}
    with (
        distributed.LocalCluster(**options, threads_per_worker=1) as cluster,
        distributed.Client(cluster.scheduler_address) as client,
    ):
        yield client


def main(kind, protocol, cycles, seed):
    dice = random.Random(seed)
    for cycle in range(int(cycles)):
        try:
            with (plain if kind == "plain" else reconvene.dask.cluster)(2, protocol) as client:
                assert client.gather(client.map(abs, [-1, -2])) == [1, 2]
                client.run_on_scheduler(lie_in_wait, client.id, dice.uniform(0, 0.005), cycle % 2)
                client._send_to_scheduler({"op": "strike"})
                time.sleep(dice.uniform(0, 0.005))
        except Exception:
            traceback.print_exc()
        print("END OF CYCLE", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
