"""Plays many seeds of the membership simulator, or replays one with a trace."""

import argparse
import functools
import multiprocessing
import sys
import time

from tests.simulation.scenario import attempt, play


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3000, help="how many to play")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that happens in this one")
    parser.add_argument("--etcd", action="store_true", help="give each job an etcd")
    arguments = parser.parse_args()
    if arguments.replay is not None:
        play(arguments.replay, trace=print, uses_etcd=arguments.etcd)
        return
    began, failed = time.monotonic(), 0
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    with multiprocessing.Pool(arguments.processes) as pool:
        for failure in filter(
            None, pool.imap(functools.partial(attempt, uses_etcd=arguments.etcd), seeds, chunksize=50)
        ):
            failed += 1
            print(failure, flush=True)
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
