"""A one-node cluster in namespaces of its own, with no route out."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from tests.kubernetes.image import IMAGE, WORK, write_image
from tests.support import ROOT, need, unavailable, until

NODE = "10.78.0.1"
ETCD = "http://127.0.0.1:2379"
SOCKET = "/run/containerd/containerd.sock"
CONTAINERD = f"""
version = 2
root = "/var/lib/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "FOLDER/cni" }}
"""
# Short, as a name's absence is remembered this long too.
COREFILE = f"""cluster.local {{
    bind {NODE}
    kubernetes cluster.local {{
        kubeconfig kubeconfig test
    }}
    cache 5
}}"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "cni0",
    "ipam": {"type": "host-local", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.10"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "clusterDNS": [NODE],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "volumePluginDir": "/run/volumes",
    "authentication": {"x509": {"clientCAFile": "client.crt"}},
}


class Cluster:
    def __init__(self, folder):
        need("kube-apiserver", "kubelet", "kubectl", "coredns", "etcd", "containerd", "busybox", "openssl")
        if os.geteuid():
            unavailable("a kubelet needs root")
        self._folder = folder
        self._daemons = []
        self.work = folder / "work"
        """The pods' working folder."""
        self.volumes = []
        """As `reconvene manifest --volume` takes them."""
        self._holder = None

    def start(self):
        spaces = ["--net", "--uts", "--mount", "--pid", "--cgroup"]
        command = [
            "unshare",
            *spaces,
            "--mount-proc",
            "--kill-child",
            "sh",
            Path(__file__).with_name("node.sh"),
        ]
        self._holder = subprocess.Popen(
            command, cwd=self._folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "the node's namespaces could not be made"
        (first,) = psutil.Process(self._holder.pid).children()
        self._enter = ["nsenter", f"--target={first.pid}", *spaces, "--wd"]
        self._write_settings()
        self._start_control_plane()
        self._start("containerd", "--config=containerd.toml")
        write_image(self._folder / "image.tar")
        until(
            lambda: self._succeeds("ctr", "--namespace=k8s.io", "images", "import", "image.tar"), "containerd"
        )
        self._start("kubelet", "--config=kubelet.json", "--kubeconfig=kubeconfig", f"--node-ip={NODE}")
        self._start("coredns", "-conf", "Corefile")
        ready = ("kubectl", "--kubeconfig=kubeconfig", "wait", "--for=condition=Ready", "node/node")
        until(lambda: self._succeeds(*ready), f"the node to be ready; see the logs in {self._folder}")
        self._lend_folders()

    def kubectl(self, *words, text=None):
        return self._run("kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", *words, text=text)

    def apply(self, *objects):
        self.kubectl("apply", "-f-", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def close(self):
        if self._holder:
            self._holder.stdin.close()
            for process in (*self._daemons, self._holder):
                process.wait()
            self._holder.stdout.close()
            _remove_control_groups()

    def _start_control_plane(self):
        self._start(
            "etcd", "--data-dir=/run/etcd", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"
        )
        self._start(
            *("kube-apiserver", f"--etcd-servers={ETCD}", "--cert-dir=pki", f"--advertise-address={NODE}"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=test"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *("--kubelet-client-certificate=client.crt", "--kubelet-client-key=client.key"),
            "--service-cluster-ip-range=10.79.0.0/24",
        )
        until(lambda: self._succeeds("kubectl", "--kubeconfig=kubeconfig", "get", "--raw=/readyz"), "the API")
        common = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *common)
        self._start(
            *("kube-controller-manager", *common, "--service-account-private-key-file=accounts.key"),
            *("--root-ca-file=pki/apiserver.crt", "--flex-volume-plugin-dir=/run/volumes"),
        )

    def _write_settings(self):
        token, folder = secrets.token_hex(16), self._folder
        server = {"server": f"https://{NODE}:6443", "certificate-authority": "pki/apiserver.crt"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "cni").mkdir()
        for name, text in {
            "tokens.csv": f"{token},admin,1,system:masters\n",
            "kubeconfig": json.dumps(kubeconfig),
            "kubelet.json": json.dumps(KUBELET),
            "cni/pods.conf": json.dumps(NETWORK),
            "containerd.toml": CONTAINERD.replace("FOLDER", str(folder)),
            "Corefile": COREFILE,
        }.items():
            (folder / name).write_text(text)
        self._run("openssl", "genrsa", "-out", "accounts.key", "2048")
        self._run(
            *(
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-nodes",
                "-subj",
                "/CN=api/O=system:masters",
            ),
            *("-keyout", "client.key", "-out", "client.crt"),
        )

    def _lend_folders(self):
        """As claims, so that a generated manifest runs as it is. Only the working folder can be written."""
        self.work.mkdir()
        wanted = {Path(path) for path in ("/usr", sys.base_prefix, sys.prefix, ROOT)}
        outermost = [path for path in wanted if wanted.isdisjoint(path.parents)]
        sources = {WORK: str(self.work)}
        for number, path in enumerate(outermost):
            sources[path] = f"/run/lent/{number}"
            self._run("mount", "--mkdir", "--bind", "--read-only", path, sources[path])
        for number, (target, source) in enumerate(sources.items()):
            name = f"folder-{number}"
            both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
            volume = {**both, "capacity": {"storage": "1Gi"}, "hostPath": {"path": source}}
            claim = {**both, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
            for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
                self.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
            self.volumes.append(f"{name}:{target}")

    def _start(self, *command):
        with open(self._folder / f"{command[0]}.log", "wb") as log:
            env = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
            self._daemons.append(subprocess.Popen([*self._enter, *command], stdout=log, stderr=log, env=env))

    def _run(self, *command, text=None):
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        words = [*self._enter, *map(str, command)]
        done = subprocess.run(words, input=text or "", capture_output=True, text=True, env=env)
        if done.returncode:
            raise Failed(done.stderr)
        return done.stdout

    def _succeeds(self, *command):
        with contextlib.suppress(Failed):
            self._run(*command)
            return True
        return False


class Failed(Exception):
    pass


def _remove_control_groups():
    """Those that containerd made under ours. The kernel refuses to remove one that is in use."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, ours = line.split(":", 2)
        top = Path(
            "/sys/fs/cgroup", controller.removeprefix("name=") or "unified", ours.lstrip("/"), "k8s.io"
        )
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
