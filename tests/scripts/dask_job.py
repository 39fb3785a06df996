"""Says which workers it has whenever they change, until the file `done` exists. Then work crosses them."""

import os
import socket
import sys
import time

import kit

import reconvene.dask


def identity():
    return socket.gethostname(), os.getpid()  # Hosts with pid namespaces may give out the same pid.


with reconvene.dask.connect(*sys.argv[1:]) as client:
    told = None
    while told is None or not os.path.exists("done"):
        workers = client.scheduler_info(-1)["workers"]
        # A worker that moves off loopback keeps its name.
        if workers and (present := {address: each["name"] for address, each in workers.items()}) != told:
            told, names = present, sorted(present.values())
            kit.record(
                host=socket.gethostname(), workers=names, addresses=[client.scheduler.address, *workers]
            )
        time.sleep(0.02)
    parts = [client.submit(identity, workers=[address], pure=False) for address in workers]
    print("crossed", len(client.submit(set, parts).result()))
