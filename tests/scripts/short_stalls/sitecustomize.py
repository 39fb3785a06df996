"""On a launcher's PYTHONPATH, this has its agents take STALL_AFTER seconds for a stall, and not a minute."""

import os
import re
import sys

import cheap_imports  # noqa: F401

if any(re.search(r"^reconvene$|reconvene\.(agent\.daemon|ssh\.remote_main)", word) for word in sys.orig_argv):
    from reconvene.membership import stalls

    stalls.STALL_AFTER = float(os.environ["STALL_AFTER"])
