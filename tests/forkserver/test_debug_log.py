"""What LOGLEVEL shows of the fork server."""

import re
import sys

from tests.support import SCRIPTS


def test_the_fork_servers_lines_reach_the_console_once_and_no_workers_stream(
    launch, write, library, tmp_path
):
    library("lib", "import os\nos.write(2, b'half a line')")
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}", "LOGLEVEL": "DEBUG", "A_SECRET": "hunter2"}
    job = launch("--nproc-per-node=2", "--tee=2", write("w.py", "import lib"), env=env).ends_with(0)
    (line,) = re.findall(r".*preloading `import lib`", job.err)
    server = re.match(r"reconvene\[\d+\]", line)[0]
    assert not re.search(rf"\[default.*{re.escape(server)}", job.err)
    assert job.err.count("]:half a line") == 2 and "hunter2" not in job.err


def test_a_later_launch_has_its_own_level(launch, write):
    script = """
        import logging, os
        import reconvene as rc
        for level in ("", "DEBUG", ""):
            os.environ["LOGLEVEL"] = level
            print(rc.launch(lambda: logging.getLogger("reconvene").level, nproc=1, init=False)[0])
    """
    assert launch(write("w.py", script), launcher=[sys.executable]).ends_with(0).out == "30\n10\n30\n"
