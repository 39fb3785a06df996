"""Makes a worker's calls into the checkpoints' storage fail, for as long as the test's file says so."""

import errno
import json
import os
import random
import threading
import time

import kit

from reconvene.recovery.checkpoint.storage import Storage

ORDERS = "storage-fault"


def orders():
    try:
        with open(ORDERS) as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def install():
    # The global generator is part of the state.
    dice, real = random.SystemRandom(), Storage._call_once

    def call_once(self, doing, work, give_up):
        fault = orders()
        if not fault or dice.random() >= fault["share"]:
            return real(self, doing, work, give_up)
        if fault["manner"] == "full" and not doing.startswith("writing"):
            return real(self, doing, work, give_up)
        is_renewal = threading.current_thread().name == "reconvene-lease"

        def failing():
            if fault["manner"] == "error after the call has worked":
                work()
            kit.record(event="storage fault", number=fault["number"], doing=doing, is_renewal=is_renewal)
            if fault["manner"] == "stall":
                while orders() == fault:
                    time.sleep(0.1)
                return work()
            code = errno.ENOSPC if fault["manner"] == "full" else dice.choice((errno.EIO, errno.ESTALE))
            raise OSError(code, os.strerror(code))

        return real(self, doing, failing, give_up)

    Storage._call_once = call_once
