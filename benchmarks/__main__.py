"""Runs benchmarks, writes their rows into docs/benchmarks.md, and fails if a target is missed."""

import argparse
import importlib
import sys

from benchmarks import table

NAMES = (
    "launch",
    "commands",
    "footprint",
    "restart",
    "scale",
    "recovery",
    "goodput",
    "frameworks",
    "healing",
    "sharded",
    "checkpoints",
    "plugin",
    "horovod",
    "dask_close",
    "page",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(NAMES)}")
    names, missed = parser.parse_args().names or NAMES, 0
    if unknown := set(names) - set(NAMES):
        parser.error(f"{min(unknown)!r} is none of {', '.join(NAMES)}")
    for name in names:
        rows = []
        for row in importlib.import_module(f"benchmarks.{name}").rows():
            print(table.line(name, row), flush=True)
            rows.append(row)
        # After each, so that a later one's failure loses nothing.
        table.PAGE.write_text(table.updated(table.PAGE.read_text(), table.machine(), NAMES, {name: rows}))
        missed += sum(row.is_missed for row in rows)
    sys.exit(f"targets missed: {missed}" if missed else 0)


if __name__ == "__main__":
    main()
