"""A real three-member etcd, each member on a namespace host of its own."""

import json
import shlex
import subprocess

import trustme

from tests.support import need, until


class Etcd:
    def __init__(self, network, folder):
        need("etcd", "etcdctl")
        self.hosts = {name: network.host(name) for name in ("e1", "e2", "e3")}
        self.endpoints = ",".join(host.address for host in self.hosts.values())
        self.folder = folder
        self._members = {}
        self._scheme, self._server_flags, self._client_flags = "http", [], []
        folder.mkdir()

    def use_tls(self):
        """Clients must show a certificate too. Leaves ca.pem and client.pem in the folder."""
        authority, folder = trustme.CA(), self.folder
        authority.cert_pem.write_to_path(folder / "ca.pem")
        server = authority.issue_cert("127.0.0.1", *(host.address for host in self.hosts.values()))
        server.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
        self._scheme = "https"
        self._server_flags = [f"--{flag}={folder}/server.pem" for flag in ("cert-file", "key-file")]
        self._server_flags += [f"--trusted-ca-file={folder}/ca.pem", "--client-cert-auth"]
        self._client_flags = [f"--cacert={folder}/ca.pem", f"--cert={folder}/client.pem"]
        self._client_flags += [f"--key={folder}/client.pem"]

    def require_user(self, name, password, prefix):
        for words in (
            ["user", "add", "root:root"],
            ["user", "add", f"{name}:{password}"],
            ["role", "add", name],
            ["role", "grant-permission", name, "--prefix=true", "readwrite", prefix],
            ["user", "grant-role", name, name],
            ["auth", "enable"],
        ):
            self.control(*words)
        self._client_flags.append("--user=root:root")

    def start(self, *names):
        peers = ",".join(f"{name}=http://{host.address}:2380" for name, host in self.hosts.items())
        for name in names or self.hosts:
            host = self.hosts[name]
            peer, client = f"http://{host.address}:2380", f"{self._scheme}://{host.address}:2379"
            everywhere = f"{self._scheme}://0.0.0.0:2379"
            command = ["etcd", f"--name={name}", f"--data-dir={self.folder / name}", "--bcrypt-cost=4"]
            command += [f"--initial-cluster={peers}", f"--listen-peer-urls={peer}"]
            command += [f"--initial-advertise-peer-urls={peer}", f"--listen-client-urls={everywhere}"]
            command += [f"--advertise-client-urls={client}", *self._server_flags]
            with open(self.folder / f"{name}.log", "ab") as log:
                self._members[name] = subprocess.Popen(
                    [*host.prefix, "setpriv", "--pdeathsig=KILL", *command], stdout=log, stderr=log
                )
        until(lambda: self._answers("get", "nothing"), "etcd to elect a leader")

    def kill(self, *names):
        for name in names or list(self._members):
            member = self._members.pop(name)
            member.kill()
            member.wait()

    def leader(self):
        statuses = json.loads(self.control("endpoint", "status", "--write-out=json"))
        (url,) = [
            s["Endpoint"] for s in statuses if s["Status"]["leader"] == s["Status"]["header"]["member_id"]
        ]
        return next(name for name, host in self.hosts.items() if f"//{host.address}:" in url)

    def stored(self):
        return self.control("get", "--prefix", "--keys-only", "/").split()

    def control(self, *words, stdin="/dev/null"):
        living = [self.hosts[name] for name in self._members]
        urls = ",".join(f"{self._scheme}://{host.address}:2379" for host in living)
        command = ["etcdctl", f"--endpoints={urls}", "--command-timeout=30s", *self._client_flags, *words]
        return living[0].run(f"ETCDCTL_API=3 {shlex.join(command)} < {shlex.quote(str(stdin))}")

    def close(self):
        self.kill()

    def _answers(self, *words):
        try:
            self.control(*words)
        except subprocess.CalledProcessError:
            return False
        return True
