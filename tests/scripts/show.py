"""Prints this worker's variables and arguments. With HOLD, it stays until that file exists."""

import os
import sys

import kit

kit.record(**os.environ, argv=sys.argv[1:])
if hold := os.environ.get("HOLD"):
    kit.wait_for(hold)
