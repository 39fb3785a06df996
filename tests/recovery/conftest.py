import itertools
import json
import sys
import textwrap

import pytest
import torch

import reconvene as rc

PREAMBLE = """\
import errno, glob, os, signal, sys, time
import torch
import torch.distributed as dist
import reconvene as rc
import kit

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def once(name):
    '''True for the first process to ask.'''
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def touch_once_blocked(name, inside="torch/distributed/"):
    '''Makes a file as soon as the main thread stands still below a frame of such a path.'''
    import threading, traceback
    def watch(earlier=None):
        while True:
            frame = sys._current_frames()[threading.main_thread().ident]
            files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
            position = any(inside in file for file in files) and (frame.f_code, frame.f_lasti)
            del frame  # It would keep groups alive.
            if position and position == earlier:
                return kit.touch(name)
            earlier = position
            time.sleep(0.02)
    threading.Thread(target=watch, daemon=True).start()

def total(value, group=None):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()

"""


@pytest.fixture
def script(write):
    return lambda text: write("train.py", PREAMBLE + textwrap.dedent(text))


@pytest.fixture
def run(launch, script):
    """Starts this script on one node."""

    def start(workers, *flags, text, **options):
        return launch(f"--nproc-per-node={workers}", "--max-backoff=0", *flags, script(text), **options)

    return start


COUNTING = """\
rc.init()
os.environ.setdefault("RANK", "0")
state = rc.State(steps=0, weights=torch.zeros({size}))
{setup}
{checkpoint_to}

@rc.elastic
def train(state):
    kit.record(event="enter", steps=state.steps, weight=state.weights.mean().item())
    while total(int(state.steps >= {steps} or os.path.exists("done"))) == 0:
{step}
        state.weights += total(1) / dist.get_world_size()
        state.steps += 1
        state.commit()
        time.sleep({pause})
{after}

train(state)
{end}
kit.record(event="end", steps=state.steps, weight=state.weights.mean().item())
"""


@pytest.fixture
def counting(script):
    """Writes a script whose weights count its steps, with this code before it, in each step, and after it."""

    def write_script(
        folder='"saved"', options="", steps=10**9, size=1000, pause=0, setup="", step="", after="", end=""
    ):
        def block(code, depth):
            return textwrap.indent(textwrap.dedent(code), "    " * depth)

        call = "" if options is None else f"state.checkpoint_to({folder}, {options})"
        code = {"setup": block(setup, 0), "step": block(step, 2), "after": block(after, 1), "end": end}
        return script(COUNTING.format(checkpoint_to=call, steps=steps, size=size, pause=pause, **code))

    return write_script


@pytest.fixture
def count(launch, counting):
    """Starts that script on one node, or with 0 workers under plain Python."""

    def start(workers, *flags, env=None, on=None, prefix=(), **script):
        if not workers:
            return launch(counting(**script), launcher=[sys.executable], env=env, on=on, prefix=prefix)
        words = (f"--nproc-per-node={workers}", "--max-backoff=0", *flags, counting(**script))
        return launch(*words, env=env, on=on, prefix=prefix)

    return start


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def events(tmp_path):
    """Returns the events of one kind in the latest job's log."""

    def read(kind):
        lines = max(tmp_path.glob(".state/reconvene/*.jsonl")).read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    return read


def undisturbed_weights(steps):
    """What regression.py must end with, by a plain loop in this process."""
    data = torch.randn(1001, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    loader = rc.ElasticLoader(data, 50, seed=3)
    torch.manual_seed(0)
    model, trace = torch.nn.Linear(8, 1, dtype=torch.float64), torch.zeros(8, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step % 7))
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        optimizer.zero_grad()
        (model(batch[:, :8]) - batch[:, 8:]).square().mean().backward()
        optimizer.step()
        scheduler.step()
        trace += model.weight.detach()[0]
    return [*model.weight[0].tolist(), *trace.tolist()]


@pytest.fixture
def assert_undisturbed():
    """That regression.py ended on every rank as a single process does."""

    def check(*jobs):
        ends = [record for job in jobs for record in job.events("end")]
        (steps,) = {record["steps"] for record in ends}
        expected = undisturbed_weights(steps)
        for record in ends:
            assert record["weights"] == pytest.approx(expected, rel=1e-9, abs=1e-9)

    return check
