"""A real Slurm cluster on namespace hosts. The controller and the user are on `head`."""

import shlex
import subprocess
import tempfile
from pathlib import Path

from tests.support import need, unavailable, until

NODES = ("n08", "n09", "n10")
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
AuthInfo=socket={folder}/munge,cred_expire=5
ReturnToService=2
GresTypes=gpu
NodeName=n[08-10] CPUs=8 Gres=gpu:h100:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, network):
        need("slurmctld", "slurmd", "srun", "munged", "mungekey")
        self._daemons = []
        # A socket's path must be short.
        self._scratch = tempfile.TemporaryDirectory(prefix="slurm")
        self._folder = folder = Path(self._scratch.name)
        self.hosts = {name: network.host(name) for name in ("head", *NODES)}
        self.head = self.hosts["head"]
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self):
        folder = self._folder
        if subprocess.run([*self.head.prefix, "setpriv", "--clear-groups", "true"]).returncode:
            unavailable("Slurm needs root")
        for host in self.hosts.values():
            (folder / "spool" / host.name).mkdir(parents=True)
            for other in self.hosts.values():
                host.learn(other.name, other.address)
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        # Slurm takes any character device for a GPU, and never opens it.
        for index, device in enumerate(("null", "zero", "full", "urandom")):
            (folder / f"gpu{index}").symlink_to(f"/dev/{device}")
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 Flags=nvidia_gpu_env File={folder}/gpu[0-3]\n")
        self.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = [f"--{name}={folder}/{name}" for name in ("pid-file", "seed-file")]
        self._start(
            self.head, "munged", "-Ff", f"--key-file={folder}/key", f"--socket={folder}/munge", *files
        )
        until((folder / "munge").exists, "munge's socket")
        self._start(self.head, "slurmctld", "-D")
        until(lambda: ":1AA1" in self.head.run("cat /proc/net/tcp"), "the controller to listen")
        for name in NODES:
            self._start(self.hosts[name], "slurmd", "-D")
        until(lambda: self.run("sinfo", "-ho", "%D %t").strip() == f"{len(NODES)} idle", "idle nodes")

    def run(self, *words, folder="."):
        assignment = shlex.join(f"{name}={value}" for name, value in self.env.items())
        return self.head.run(f"cd {shlex.quote(str(folder))}; {assignment} {shlex.join(map(str, words))}")

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.communicate()
        self._scratch.cleanup()

    def _start(self, host, *command):
        # In a process namespace whose first process ends with its input. `unshare` returns only once the
        # kernel has ended all the others, so no step's daemon can write in the folder after that.
        confined = [
            "unshare",
            "--pid",
            "--mount-proc",
            "--kill-child",
            "sh",
            "-c",
            '"$@" & cat; exit',
            "init",
        ]
        with open(self._folder / f"{command[0]}.{host.name}.log", "wb") as log:
            words = [*host.prefix, *confined, *command]
            env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **self.env}
            self._daemons.append(
                subprocess.Popen(words, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env)
            )
