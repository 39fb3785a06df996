"""A backend for CPU tensors that has NCCL's manners, and just enough of CUDA for reconvene to find it.

- A collective is queued, and `wait()` returns at once. The next use of a tensor waits for the queue.
- `abort()` fills pending outputs with NaN and raises nothing. Peers' collectives then end with NaN too.
- An abort lasts until all of the process's communicators are being aborted, or for ever if that is asked for.
- A dead peer raises nothing. Errors and timeouts show only in `get_error()`.
- The queue belongs to the device with the local rank's number, while the current device is 0.
"""

import collections
import contextlib
import enum
import os
import pickle
import queue
import secrets
import socket
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

NAME = "simulated_nccl"
OWN_DEVICE = int(os.environ.get("LOCAL_RANK", 0))
ErrorType = enum.Enum("ErrorType", "SUCCESS TIMEOUT COMM_ERROR")

# DDP's C++ reads its results at once, where InStreamOrder cannot hold it back.
_CALLS_INTO_CPP = ("torch/distributed/utils.py", "torch/nn/parallel/distributed.py", "torch/collectives.py")

blocks_in_abort = False
is_stalled = False
_unfinished = set()
_awaited = set()
_communicators = weakref.WeakSet()
(_future := torch.futures.Future()).set_result([])
_FINISHED = torch._C._distributed_c10d._create_work_from_future(_future)


class Work(dist.Work):
    def __init__(self, given, outputs, combine):
        super().__init__()
        self.given, self.outputs, self.combine = given, outputs, combine
        self.done, self.future = threading.Event(), torch.futures.Future()

    def wait(self, timeout=None):
        _awaited.add(self.done)
        if sys._getframe(1).f_code.co_filename.endswith(_CALLS_INTO_CPP):
            self.done.wait()
        return dist.Work.wait(_FINISHED)  # Every real backend's wait goes through that method.

    def get_future(self):
        return self.future


class Communicator:
    def __init__(self, store, rank, size, timeout):
        self.rank, self.size, self.timeout = rank, size, timeout.total_seconds()
        self.error, self.is_aborted, self.count = ErrorType.SUCCESS, False, 0
        self.queue = queue.SimpleQueue()
        self.recent = collections.deque(maxlen=100)  # torch does not keep a Work's Python half alive.
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(f"\0{(name := secrets.token_hex(8))}")
        self.socket.settimeout(0.01)
        store.set(f"address {rank}", name)
        self.addresses = [b"\0" + store.get(f"address {each}") for each in range(size)]
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        _communicators.add(self)

    def launch(self, tensor, outputs, combine):
        if self.is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}.")
        work = Work(tensor, outputs, combine)
        self.count += 1
        _unfinished.add(work.done)
        self.recent.append(work)
        self.queue.put((self.count, work))
        return work

    def abort(self):
        while blocks_in_abort:
            time.sleep(1)
        self.is_aborted = True
        self.shutdown()
        while _unfinished:  # NCCL frees memory, which waits for every kernel on the device.
            time.sleep(0.001)

    def shutdown(self):
        self.queue.put(None)
        self.thread.join()

    def get_error(self):
        return self.error

    def _set_default_timeout(self, timeout):
        self.timeout = timeout.total_seconds()

    def _get_sequence_number_for_group(self):
        return self.count

    def _group_start(self):
        """As in NCCL, a group has no effect on calls from other threads, such as torch's aborts."""

    _group_end = _group_start

    def _run(self):
        arrived = collections.defaultdict(dict)
        with self.socket, torch.no_grad():
            for number, work in iter(self.queue.get, None):
                while is_stalled and not self.is_aborted:
                    time.sleep(0.01)
                parts = self._exchange(number, work.given.detach().numpy(), arrived)
                for index, output in enumerate(work.outputs):
                    if parts:
                        output.copy_(work.combine(parts, index))
                    else:
                        output.fill_(float("nan") if output.is_floating_point() else 77)
                _unfinished.discard(work.done)
                work.done.set()
                work.future.set_result(work.outputs)

    def _exchange(self, number, array, arrived):
        """Returns each rank's tensor, or None after an abort here or on a peer."""
        give_up = time.monotonic() + self.timeout
        # Data travels only once all have come, as on a ring. So a rank that aborts before leaves a gap.
        for round_, message in enumerate((True, array)):
            parts = arrived[number, round_]
            self._send(number, round_, None if self.is_aborted else message)
            while len(parts) < self.size and not self.is_aborted:
                if any(each is None for each in parts.values()):
                    break
                if time.monotonic() > give_up and self.error is ErrorType.SUCCESS:
                    self.error = ErrorType.TIMEOUT
                with contextlib.suppress(TimeoutError):
                    while self.error is ErrorType.SUCCESS and len(parts) < self.size:
                        key, rank, part = pickle.loads(self.socket.recv(1 << 16))
                        arrived[key][rank] = part
                time.sleep(0 if self.error is ErrorType.SUCCESS else 0.01)
            del arrived[number, round_]
        if self.is_aborted or any(each is None for each in parts.values()):
            return None
        return (
            [torch.from_numpy(parts[rank]) for rank in range(self.size)] if len(parts) == self.size else None
        )

    def _send(self, number, round_, part):
        for address in self.addresses:
            while not self._try_to_send(pickle.dumps(((number, round_), self.rank, part)), address):
                if self.is_aborted:
                    break

    def _try_to_send(self, message, address):
        try:
            self.socket.sendto(message, address)
        except TimeoutError:
            return False
        except OSError:
            pass  # The peer is dead.
        return True


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.communicator = Communicator(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def _get_backend(self, device):
        if device.type != "cuda":
            raise RuntimeError("No backend type associated with this device type")
        return self.communicator

    def allreduce(self, tensors, options=None):
        return self.communicator.launch(tensors[0], tensors, lambda parts, _: sum(parts))

    def broadcast(self, tensors, options):
        root = options.rootRank
        return self.communicator.launch(tensors[0], tensors, lambda parts, _: parts[root])

    def allgather(self, outputs, inputs, options=None):
        return self.communicator.launch(inputs[0], outputs[0], lambda parts, index: parts[index])

    def shutdown(self):
        self.communicator.shutdown()


class Event:
    def __init__(self, device):
        self.device = device
        self._pending = set(_awaited) if device.index == OWN_DEVICE else set()

    def synchronize(self):
        for done in self._pending:
            done.wait()
            _awaited.discard(done)


class Stream:
    def __init__(self, device=None):
        self.device = torch.device("cuda", 0) if device is None else device

    def record_event(self):
        return Event(self.device)

    def synchronize(self):
        self.record_event().synchronize()


class InStreamOrder(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
        if _awaited and not is_collective and function.__name__ not in ("__get__", "device", "is_complex"):
            Stream(torch.device("cuda", OWN_DEVICE)).synchronize()
        return function(*arguments, **(keywords or {}))


def fail():
    """Breaks this rank's links, with no death."""
    for communicator in _communicators:
        communicator.error = ErrorType.COMM_ERROR


def _show_to_reconvene(owner, name, replacement):
    """torch itself would try to use a GPU that it was told of."""
    real = getattr(owner, name, None)

    def either(*arguments):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("reconvene")
        return (replacement if is_ours else real)(*arguments)

    setattr(owner, name, either)


def install():
    dist.Backend.register_backend(NAME, Group, devices=["cpu"])
    dist.ProcessGroupNCCL = Communicator
    _show_to_reconvene(dist, "is_nccl_available", lambda: True)
    _show_to_reconvene(torch._C, "_cuda_hasPrimaryContext", lambda index: index == OWN_DEVICE)
    _show_to_reconvene(torch.cuda, "is_initialized", lambda: True)
    _show_to_reconvene(torch.cuda, "device_count", lambda: 8)
    _show_to_reconvene(torch.cuda, "current_stream", Stream)
    _show_to_reconvene(torch.cuda, "stream", contextlib.nullcontext)
    _show_to_reconvene(torch.cuda, "device", contextlib.nullcontext)
    _show_to_reconvene(torch.cuda, "get_rng_state", lambda device: torch.zeros(16, dtype=torch.uint8))
    torch.cuda.Stream = Stream
    InStreamOrder().__enter__()
