"""Hosts in network namespaces, on bridges with no route out.

Each namespace is held by a process that ends with the test, so none can be left behind.
"""

import os
import re
import subprocess
import sys

from tests.support import need, unavailable

SILENT_RESOLVER = """
import socket, sys
listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
listener.bind(("127.0.0.53", 53))
print(flush=True)
sys.stdin.read()
"""


class Namespace:
    def __init__(self, command, spaces):
        self._held = []
        holder = self.hold([*command, "sh", "-c", "echo; exec cat"])
        self.pid = holder.pid
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self._enter = ["nsenter", f"--target={self.pid}", *user]
        self.prefix = [*self._enter, *spaces]

    def hold(self, command):
        """Keep a process that prints a line when ready and ends with its input."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._held.append(process)
        if not process.stdout.readline():
            self.close()
            unavailable("this user cannot make network namespaces")
        return process

    def run(self, script):
        return subprocess.run(
            [*self.prefix, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def packets_counted(self, table):
        """How many packets have met the counting rules of an nftables table."""
        return sum(map(int, re.findall(r"counter packets (\d+)", self.run(f"nft list table {table}"))))

    def close(self):
        while self._held:
            self._held.pop().communicate()


class Host(Namespace):
    def __init__(self, switch, name, folder):
        super().__init__(
            [*switch.prefix, "unshare", "--net", "--uts", "--mount"], ["--net", "--uts", "--mount", "--wd=."]
        )
        self.name = name
        self.address = None
        self._folder = folder
        folder.mkdir(parents=True)
        (folder / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.53\n")
        mounts = "; ".join(f"mount --bind '{file}' /etc/{file.name}" for file in folder.iterdir())
        self.run(f"hostname {name}; ip link set lo up; {mounts}")

    def learn(self, name, address):
        with open(self._folder / "hosts", "a") as hosts:
            hosts.write(f"{address} {name}\n")

    def forget(self, name):
        lines = (self._folder / "hosts").read_text().splitlines(keepends=True)
        (self._folder / "hosts").write_text("".join(line for line in lines if name not in line.split()))

    def reject(self, answer="tcp reset"):
        """A firewall answers all TCP from other hosts in this way, until `admit()`."""
        need("nft")
        rule = (
            f"type filter hook input priority 0; iifname eth0 meta l4proto tcp counter reject with {answer};"
        )
        self.run(f"echo 'table inet wall {{ chain in {{ {rule} }}; }}' | nft -f -")

    def packets_rejected(self):
        return self.packets_counted("inet wall")

    def admit(self):
        self.run("nft delete table inet wall")

    def limit_sending(self, megabits):
        """Lets this host send only so many megabits a second."""
        need("tc")
        self.run(f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 512kb latency 50ms")

    def bytes_received(self):
        """From all other hosts, with the packets' headers."""
        return int(self.run("grep eth0: /proc/net/dev").partition(":")[2].split()[0])

    def drop_lookups(self):
        """Lookups outside the hosts file take 150 s, where otherwise they are refused at once."""
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.53\noptions timeout:30 attempts:5\n")
        self.hold([*self.prefix, sys.executable, "-c", SILENT_RESOLVER])

    def lookups_waiting(self):
        """Bytes of questions that the silent resolver has been sent."""
        table = [line.split() for line in self.run("cat /proc/net/udp").splitlines()]
        return sum(int(row[4].split(":")[1], 16) for row in table if row[1].endswith(":0035"))


class Network:
    def __init__(self, folder):
        need("ip", "unshare", "nsenter")
        self._folder = folder
        self._switch = Namespace(
            ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net"], ["--net"]
        )
        self._hosts = []
        self._bridges = set()

    def host(self, name, *, interface="eth0", ipv6=False):
        host = Host(self._switch, name, self._folder / name)
        self._hosts.append(host)
        number = len(self._hosts)
        host.address = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        self.plug(host, "main", interface, f"{host.address}/64 nodad" if ipv6 else f"{host.address}/24")
        return host

    def hosts(self, names, **options):
        return [self.host(name, **options) for name in names]

    def plug(self, host, bridge, interface, address):
        if bridge not in self._bridges:
            self._bridges.add(bridge)
            self._switch.run(
                f"ip link add name {bridge} type bridge mcast_snooping 0; ip link set dev {bridge} up"
            )
        port = f"{bridge}-{host.name}"
        self._switch.run(
            f"ip link add name {port} type veth peer name {interface} netns {host.pid}; "
            f"ip link set dev {port} master {bridge} up"
        )
        host.run(f"ip addr add {address} dev {interface}; ip link set dev {interface} up")

    def cut(self, host, *tasks):
        """Silently drop all packets between these hosts and the rest, until `heal(host)`."""
        need("nft")
        side = "{" + ", ".join(f'"main-{each.name}"' for each in (host, *tasks)) + "}"
        rules = f"iifname {side} oifname != {side} counter drop; "
        rules += f"iifname != {side} oifname {side} counter drop;"
        table = (
            f"table bridge cut_{host.name} {{ chain f {{ type filter hook forward priority 0; {rules} }}; }}"
        )
        self._switch.run(f"echo '{table}' | nft -f -")

    def packets_dropped(self, host):
        return self._switch.packets_counted(f"bridge cut_{host.name}")

    def heal(self, host):
        self._switch.run(f"nft delete table bridge cut_{host.name}")

    def close(self):
        for namespace in (*self._hosts, self._switch):
            namespace.close()
