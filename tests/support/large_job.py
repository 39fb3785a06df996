"""The events of a large job with many failures."""

import random

from reconvene.diagnosis import events

WORST = "ip-10-0-0-31.us-west-2.compute.internal"
HEADER = events.Log(0.0, events.VERSION, "large", "train.py", "head", 1, 1798200000.0, id="large")


def large_job(hosts=500, failures=5000):
    """Every tenth failure is WORST's. At every twentieth a host is lost, and a late one comes at the end."""
    dice = random.Random(0)
    names = [f"ip-10-0-{number // 250}-{number % 250}.us-west-2.compute.internal" for number in range(hosts)]
    nodes, step, lost = (), 0, ""
    for number in range(1, failures + 2):
        at = 600.0 * number
        if number % 20 in (1, 2) or number > failures:
            present = [*names[: hosts - 1], *names[hosts - 1 :] * (number > failures)]
            if number % 20 == 1 and 1 < number <= failures:
                present.remove(lost)
            nodes = tuple(events.NodeRanks(name, 7, 8 * index, 8) for index, name in enumerate(present))
        yield events.Generation(at - 595, number, number - 1, True, nodes, "run")
        yield events.Working(at - 580, max(0, step - 50), 1)
        step += 500
        yield events.Alive(at - 1, 9.0, step, 1, beats=550, saving=20.0)
        if number <= failures:
            node = dice.choice(nodes[: len(nodes) * 4 // 5])
            if number % 10 == 5:
                node = next(each for each in nodes if each.host == WORST)
            rank, lost = node.first_rank + dice.randrange(8), node.host
            trace = f"Traceback (most recent call last):\n{'  a frame of the model' * 20}\nError {number}"
            cause = events.Cause("raised", rank, node.host, 1, trace)
            reason = f"failure {number}: rank {rank} on {node.host} raised an error"
            if number % 20 == 0:
                cause, reason = events.Cause("node_lost", None, lost, 0), f"failure {number}: lost {lost}"
            yield events.Pause(at, reason, cause, 10.0)
    yield events.End(at, 0, "", job="ended")
