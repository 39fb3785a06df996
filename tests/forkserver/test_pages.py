import json
import sys

FORKS = """
    import json, mmap, os, resource
    from reconvene.forkserver import pages

    PAGES = 2000
    memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory.write(b"p" * len(memory))

    def faults_of_writing():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        memory[:: mmap.PAGESIZE] = b"c" * PAGES
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    (written, tell), (done, finish) = os.pipe(), os.pipe()
    if not (sibling := os.fork()):
        os.write(tell, str(faults_of_writing()).encode())
        os.read(done, 1)
        os._exit(0)
    unprepared = int(os.read(written, 99))
    if not os.fork():
        pages.touch_like(sibling)
        unchanged = memory[:] == b"p" * len(memory)
        print(json.dumps([unprepared, faults_of_writing(), unchanged]), flush=True)
        os.write(finish, b".")
        os._exit(0)
    os.wait(), os.wait()
"""


def test_a_fork_takes_its_siblings_faults_ahead_and_none_of_its_bytes(launch, write):
    job = launch(write("forks.py", FORKS), launcher=[sys.executable]).ends_with(0)
    unprepared, prepared, unchanged = json.loads(job.out)
    assert unprepared >= 2000 and prepared < 100 and unchanged
