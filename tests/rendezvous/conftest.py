import pytest

from tests.support import SCRIPTS


@pytest.fixture
def c10d(launch):
    """Starts one agent of a job. A flag among the words overrides the default."""

    def start(endpoint, nnodes, *words, script="show.py", **options):
        flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--nnodes={nnodes}"]
        return launch(*flags, *words, SCRIPTS / script if (SCRIPTS / script).exists() else script, **options)

    return start


@pytest.fixture
def static(launch):
    def start(address, nnodes, rank, *words, script="show.py", **options):
        flags = [f"--master-addr={address}", f"--nnodes={nnodes}", f"--node-rank={rank}"]
        return launch(*flags, *words, SCRIPTS / script if (SCRIPTS / script).exists() else script, **options)

    return start
