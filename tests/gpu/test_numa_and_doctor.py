"""`--numa-binding` and `reconvene doctor` on a real GPU."""

import os
import re
import shutil
import subprocess

from tests.support.jobs import COMMAND

OURS = """
import os, kit, torch
torch.ones(1, device="cuda").item()
kit.record(cpus=sorted(os.sched_getaffinity(0)))
"""
# torchrun needs numactl, which a machine may lack. So this asks the function that chooses torchrun's CPUs.
THEIRS = """
import os, kit, torch
from torch.numa import binding
choose, cpus = binding._get_logical_cpus_to_bind_to, {}
index = choose.__code__.co_varnames[0]  # Its name differs between releases.
for mode in binding.AffinityMode:
    try:
        cpus[mode.value] = sorted(choose(**{index: 0}, numa_options=binding.NumaOptions(mode)))
    except (OSError, RuntimeError, ValueError) as error:
        cpus[mode.value] = repr(error)
kit.record(cpus=cpus, torch=torch.__version__, nccl=".".join(map(str, torch.cuda.nccl.version())))
"""


def test_numa_binding_agrees_with_torchrun_and_doctor_names_the_versions(launch, write):
    # All start at once, as each takes seconds to import torch and start CUDA.
    theirs = launch(write("theirs.py", THEIRS))
    doctor = launch(launcher=(*COMMAND, "doctor"), env={"COLUMNS": "300"})
    script = write("ours.py", OURS)
    starts = {"node": [], "socket": [], "exclusive": ["--no-warm"], "core-complex": []}
    jobs = {mode: launch(f"--numa-binding={mode}", *flags, script) for mode, flags in starts.items()}

    (expected,) = theirs.ends_with(0).records()
    for mode, job in jobs.items():
        (record,) = job.ends_with(0).records()
        reasons = re.findall(r"--numa-binding leaves the workers unbound: (.+)", job.err)
        print(f"{mode}: ours {record['cpus']} {reasons}, torch's {expected['cpus'][mode]}")
        if isinstance(cpus := expected["cpus"][mode], list) and cpus:
            assert (record["cpus"], reasons) == (cpus, []), job
        else:
            assert (record["cpus"], len(reasons)) == (sorted(os.sched_getaffinity(0)), 1), job
            assert "torch" not in reasons[0], "the devices must be listed even where sysfs lacks them"

    print(shown := doctor.ends_with(0).out)
    versions = re.search(r"ok +versions .* torch (\S+), GPU driver ([0-9.]+), NCCL (\S+),", shown)
    assert versions and (versions[1], versions[3]) == (expected["torch"], expected["nccl"]), doctor
    assert re.search(r"ok +all-reduce +NCCL works", shown), doctor
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        assert versions[2] == subprocess.check_output(query, text=True, timeout=20).split()[0]
