"""Copies so many MB over TCP, as fast as Python can: `send MB`, or `receive MB ADDRESS [new]`.

The receiver prints the seconds. Its buffer has been written to before, unless it is to be `new`.
"""

import mmap
import socket
import sys
import time

PORT = 7077


def buffer(size: int, *, is_used: bool) -> memoryview:
    data = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for offset in range(0, size if is_used else 0, mmap.PAGESIZE):
        data[offset] = 1
    return memoryview(data)


def send(size: int) -> None:
    data = buffer(size, is_used=True)
    with socket.create_server(("", PORT)) as listener:
        print(flush=True)
        with listener.accept()[0] as connection:
            connection.sendall(data)


def receive(size: int, address: str, *, is_used: bool) -> None:
    whole = rest = buffer(size, is_used=is_used)
    began = time.monotonic()
    with socket.create_connection((address, PORT), timeout=60) as connection:
        connection.settimeout(None)  # Or every call would poll first.
        while rest:
            count = connection.recv_into(rest)
            assert count, "the sender has hung up"
            rest = rest[count:]
    print(time.monotonic() - began)
    whole.release()  # Not sooner, as unmapping takes time too.


if __name__ == "__main__":
    role, size = sys.argv[1], int(sys.argv[2]) * 10**6
    if role == "send":
        send(size)
    else:
        receive(size, sys.argv[3], is_used="new" not in sys.argv)
