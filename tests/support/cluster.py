"""Namespace hosts that each run a real sshd, and one from which to launch."""

import os
import subprocess

from tests.support import need, unavailable, until

SSHD = "/usr/sbin/sshd"


class Cluster:
    def __init__(self, network, folder):
        need("ssh", "ssh-keygen", SSHD)
        if os.geteuid():
            unavailable("sshd needs root")
        self.network = network
        self.folder = folder
        self.desk = network.host("desk")
        self.hosts = {}
        self._daemons = {}
        (folder / "home").mkdir(parents=True)
        for name in ("id", "host"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(f"IdentityFile {folder}/id\nUserKnownHostsFile {folder}/known\n")
        # As the system's own configuration, and with a home that has none.
        self.desk.run(f"mount --bind {folder}/config /etc/ssh/ssh_config")
        self.desk.run(f"! test -d ~root/.ssh || mount --bind {folder}/home ~root/.ssh")

    def add(self, names, port=22):
        """Only ssh's configuration knows the names."""
        for name in names:
            host = self.hosts[name] = self.network.host(name)
            settings = [
                f"HostKey {self.folder}/host",
                f"AuthorizedKeysFile {self.folder}/id.pub",
                f"Port {port}",
                f"SetEnv HOME={self.folder}/home",
                *(
                    "StrictModes no",
                    "UsePAM no",
                    "PasswordAuthentication no",
                    "PidFile none",
                    "LogLevel QUIET",
                ),
            ]
            (file := self.folder / f"{name}.conf").write_text("\n".join(settings))
            host.run("mount -t tmpfs none /run; mkdir /run/sshd")
            self._daemons[name] = subprocess.Popen([*host.prefix, SSHD, "-D", "-f", file])
            with open(self.folder / "config", "a") as config:
                config.write(f"Host {name}\n  HostName {host.address}\n")
            until(lambda host=host: host.run(f"ss -Hltn sport = :{port}"), "sshd to listen")

    def power_off(self, name):
        """Ends every process in that host's namespace but the one that holds it."""
        for pid in self.pids_on(name):
            subprocess.run(["kill", "-KILL", str(pid)], capture_output=True)

    def pids_on(self, name):
        holder = self.hosts[name].pid
        wanted, found = os.readlink(f"/proc/{holder}/ns/net"), []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                found += [pid] * (os.readlink(f"/proc/{pid}/ns/net") == wanted and pid != holder)
            except OSError:
                continue
        return found

    def is_idle(self):
        return all({*self.pids_on(name)} <= {daemon.pid} for name, daemon in self._daemons.items())

    def close(self):
        try:
            until(self.is_idle, "the hosts to be left with nothing but sshd", 30)
        finally:
            for name, daemon in self._daemons.items():
                self.power_off(name)
                daemon.wait()
