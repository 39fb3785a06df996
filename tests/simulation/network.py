"""TCP between simulated hosts: ordered, late, held up by a partition, and reset by a host or a firewall."""

from collections import deque

from reconvene.constants import LOOPBACK
from reconvene.membership import events as e
from reconvene.membership.model import Route
from reconvene.net.connections import CONNECT_DEADLINE
from reconvene.net.handshake import DEADLINE

GREETING, GREETED, HANG_UP, RESET = "greeting", "greeted", "hang up", "reset"
LONGEST_RETRANSMISSION = 1.5


class Host:
    def __init__(self, name, address):
        self.name = name
        self.address = address
        self.up = True
        self.boots = 0
        self.listeners = {}
        self.lag = 0.0
        self.refuses_calls = False
        self.rejects = False
        """A firewall answers every packet between this host and another with a reset."""


class Socket:
    def __init__(self, owner, link):
        self.owner = owner
        self.host = owner.host
        self.boot = owner.host.boots
        self.link = link
        self.other = None
        self.route = None
        self.greeted = False
        self.is_reset = False
        self.held = deque()
        self.last_arrival = 0.0
        owner.sockets[link] = self

    @property
    def open(self):
        return self.owner.sockets.get(self.link) is self


class Network:
    def __init__(self, timeline, random):
        self._timeline = timeline
        self._random = random
        self.hosts = {}
        self.latency = 0.002
        self._blocked = []
        self._stuck = {}

    def host(self, name):
        found = next((host for host in self.hosts.values() if host.name == name), None)
        address = f"10.0.0.{len(self.hosts) + 1}"
        return found or self.hosts.setdefault(address, Host(name, address))

    def block(self, paths):
        """Drop packets along these (source, target) pairs, until `unblock` is given the result."""
        self._blocked.append({(source, target) for source, target in paths if source is not target})
        return self._blocked[-1]

    def split(self, side):
        rest = [host for host in self.hosts.values() if host not in side]
        return self.block(pair for a in side for b in rest for pair in ((a, b), (b, a)))

    def unblock(self, paths):
        self._blocked = [each for each in self._blocked if each is not paths]
        self.retransmit()

    def heal(self):
        self._blocked = []
        for host in self.hosts.values():
            host.up, host.lag, host.refuses_calls, host.rejects = True, 0.0, False, False
        self.retransmit()

    def retransmit(self):
        for socket in self._stuck:
            self._timeline.after(self._random.uniform(0, LONGEST_RETRANSMISSION), self._flush, socket)
        self._stuck = {}

    @property
    def is_whole(self):
        return not self._blocked and all(host.up and not host.rejects for host in self.hosts.values())

    def is_rejected(self, source, target):
        return source is not target and (source.rejects or target.rejects)

    def passes(self, source, target):
        if self.is_rejected(source, target):
            return False
        return target.up and not (self._blocked and any((source, target) in each for each in self._blocked))

    def joins(self, one, other):
        return self.passes(one, other) and self.passes(other, one)

    def delay(self, source, target):
        return self._random.random() * (self.latency + source.lag + target.lag) + 0.0001

    def dial(self, caller, link, address, port):
        target = caller.host if address == LOOPBACK else self.hosts[address]
        socket = Socket(caller, link)
        socket.route = Route(LOOPBACK if address == LOOPBACK else caller.host.address, address)
        self._timeline.after(self.delay(caller.host, target), self._connect, socket, target, port)

    def send(self, socket, item):
        if socket.other:
            arrival = self._timeline.now + self.delay(socket.host, socket.other.host)
            socket.last_arrival = max(socket.last_arrival, arrival)
            self._timeline.at(socket.last_arrival, self._arrive, socket, item)

    def close(self, socket):
        if socket.open:
            del socket.owner.sockets[socket.link]
            self.send(socket, HANG_UP)

    def reset(self, socket):
        for end in (socket, socket.other):
            self._timeline.after(self.delay(end.host, end.host), end.owner.when_awake, self._read, end, RESET)

    def _connect(self, socket, target, port):
        if not socket.open:
            return
        if self.is_rejected(socket.host, target):
            self._fail(
                socket, self.delay(socket.host, socket.host), "connection refused", e.LinkEnding.REFUSED
            )
        elif not self.joins(socket.host, target):
            self._fail(socket, CONNECT_DEADLINE, "no answer")
        elif port not in target.listeners or target.refuses_calls:
            self._fail(socket, self.delay(target, socket.host), "connection refused", e.LinkEnding.REFUSED)
        else:
            callee = target.listeners[port]
            socket.other = Socket(callee, next(callee.accepted_links))
            socket.other.other = socket
            self.send(socket, GREETING)
            self._fail(socket, DEADLINE, "no handshake")

    def _fail(self, socket, delay, why, ending=e.LinkEnding.UNEXPLAINED):
        def unless_greeted():
            if socket.open and not socket.greeted:
                self.close(socket)
                socket.owner.step(e.Closed(socket.link, why, ending))

        self._timeline.after(delay, socket.owner.when_awake, unless_greeted)

    def _arrive(self, socket, item):
        socket.held.append(item)
        if len(socket.held) == 1:
            self._flush(socket)

    def _flush(self, socket):
        if socket.boot != socket.host.boots:
            return
        if self.is_rejected(socket.host, socket.other.host):
            socket.held.clear()
            socket.is_reset = True
            socket.owner.when_awake(self._read, socket, RESET)
            return
        if not self.passes(socket.host, socket.other.host):
            self._stuck[socket] = None
            return
        receiver = socket.other
        while socket.held:
            item = socket.held.popleft()
            if socket.is_reset and item is not RESET:
                continue
            if (receiver.boot != receiver.host.boots or receiver.is_reset) and item not in (HANG_UP, RESET):
                receiver.boot = receiver.host.boots
                receiver.held.clear()
                self.send(receiver, RESET)
            receiver.owner.when_awake(self._read, receiver, item)

    def _read(self, socket, item):
        if not socket.open:
            return
        if item is GREETING:
            self.send(socket, GREETED)
        elif item is GREETED:
            socket.greeted = True
            socket.owner.step(e.Connected(socket.link, socket.route))
        elif item is HANG_UP or item is RESET:
            del socket.owner.sockets[socket.link]
            ending = e.LinkEnding.ORDERLY if item is HANG_UP else e.LinkEnding.UNEXPLAINED
            socket.owner.step(e.Closed(socket.link, "the connection broke", ending))
        else:
            socket.owner.step(e.Received(socket.link, item))
