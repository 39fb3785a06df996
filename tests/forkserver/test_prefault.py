"""The page faults that a pre-forked process takes before it is needed."""

import json
import platform
import re
import subprocess
import sys

import pytest

KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
PAGES = 1024
TWO_FORKS = f"""
import json, mmap, os, resource, sys
from reconvene.forkserver import prefault

prefault.MAX_COPIED_BYTES = int(sys.argv[1])
used, unused = (mmap.mmap(-1, {PAGES} * mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in range(2))
for memory in (used, unused):
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory.write(b"a" * len(memory))

def faults_to_write(memory):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for offset in range(0, len(memory), mmap.PAGESIZE):
        memory[offset] = ord("b")
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

(has_written, tell), (is_over, end) = os.pipe(), os.pipe()
if not (worker := os.fork()):
    os.close(end)
    faults_to_write(used)
    os.write(tell, b".")
    os.read(is_over, 1)
    os._exit(0)
os.read(has_written, 1)
if not (fork := os.fork()):
    prefault.touch_pages_of(worker)
    is_unchanged = used.find(b"b", 0) < 0
    print(json.dumps([is_unchanged, faults_to_write(used), faults_to_write(unused)]), flush=True)
    os._exit(0)
os.waitpid(fork, 0)
os.close(end)
os.waitpid(worker, 0)
"""


@pytest.mark.skipif(KERNEL < (5, 14), reason="the kernel cannot take faults ahead")
@pytest.mark.parametrize(("limit", "is_copied"), [(2**26, True), (2**20, False)])
def test_it_copies_what_a_worker_has_written_to_within_a_limit_and_keeps_the_servers_values(limit, is_copied):
    output = subprocess.check_output([sys.executable, "-c", TWO_FORKS, str(limit)], timeout=60)
    is_unchanged, for_used, for_unused = json.loads(output)
    assert is_unchanged and for_unused >= PAGES
    assert for_used < PAGES / 10 if is_copied else for_used >= PAGES
