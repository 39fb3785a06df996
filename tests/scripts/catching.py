"""Rank 1 raises, and something catches that and exits. Usage: catching.py CATCHER ...

Each restart meets the next catcher. The culprit exits slowly, so that its peers are seen to fail first.
"""

import atexit
import logging
import os
import sys
import time
import traceback

import absl.app
import click
import hydra
import kit
import torch
import torch.distributed as dist


def train(error=ValueError):
    dist.init_process_group("gloo")
    try:
        for step in range(9):
            print("step", step, "of rank", kit.rank())
            if step == 5 and kit.rank() == 1:
                atexit.register(time.sleep, float(os.environ["EXIT_TAKES"]))
                raise error("bad batch")
            dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def by_hydra():
    hydra.main(version_base=None)(lambda config: train())()


def by_click():
    click.command()(lambda: train(click.ClickException))()


def by_absl():
    absl.app.run(lambda argv: train(absl.app.UsageError))


def by_hand():
    try:
        train()
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def by_a_logger():
    def main():
        try:
            train()
        except Exception:
            logging.exception("training has failed")
            return 3

    sys.exit(main())


def without_a_word():
    try:
        train()
    except Exception:
        raise SystemExit(2) from None


def with_no_status():
    try:
        train()
    except ValueError:
        logging.exception("training has failed")


catcher = globals()[sys.argv[1 + kit.restarts()]]
del sys.argv[1:]
catcher()
