"""Counts its runs in the folder argv[1], with a value whose pickle calls a function. argv[2] is run first.

The first release has written tests/recovery/checkpoint/format_1_unusual with it, in two runs.
"""

import sys

import torch  # noqa: F401

import reconvene as rc


def open_table(name):
    open("opened", "w").close()
    return Table(name)


class Table:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return open_table, (self.name,)


@rc.elastic
def train(state):
    print("found", state.table and state.table.name)
    if state.commits:
        state.table = Table("words")
    state.commit()


exec("".join(sys.argv[2:]))
rc.init()
state = rc.State(table=None)
state.checkpoint_to(sys.argv[1])
train(state)
