"""For tests and their workers. A process can end between being listed and being asked or signalled."""

import contextlib

import psutil


def each_of(processes, action):
    """The action's results, for those that are still there."""
    results = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            results.append(action(process))
    return results


def such_that(processes, condition):
    return list(filter(None, each_of(processes, lambda process: condition(process) and process)))


def named(processes, name):
    return such_that(processes, lambda process: process.name() == name)


def has_ended(process):
    return not such_that([process], lambda it: it.is_running() and it.status() != psutil.STATUS_ZOMBIE)
