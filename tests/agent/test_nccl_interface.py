"""Who chooses NCCL's network interface, in the cases that need only one machine."""

import sys

import pytest

from tests.support.jobs import COMMAND


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "nope,lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0"), ({"NCCL_CONF_FILE": "nccl.conf"}, None)],
)
def test_horovodruns_interfaces_give_way_to_the_users_own_for_nccl(launch, write, env, expected):
    write("nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n")
    script = write("s.py", "import os; print(repr(os.environ.get('NCCL_SOCKET_IFNAME')))")
    words = ("horovodrun", "-np", 1, "--network-interfaces=nope,lo", sys.executable, script)
    assert launch(*words, launcher=COMMAND, env=env).ends_with(0).out == f"[0]<stdout>:{expected!r}\n"


def test_a_library_that_chooses_at_import_keeps_its_choice_in_a_job_on_loopback(launch, write, tmp_path):
    write("site-packages/tuning.py", "import os\nos.environ['NCCL_SOCKET_IFNAME'] = 'ib0'")
    script = write("s.py", "import os, tuning\nprint(os.environ['NCCL_SOCKET_IFNAME'])")
    assert launch(script, env={"PYTHONPATH": f"{tmp_path}/site-packages"}).ends_with(0).out == "ib0\n"
