"""Keeps the garbage collector from searching torch's objects, which takes half of a short script's time.

It is for runs that a test only compares with or prepares by. How Python ends is not the same under it.
"""

import atexit
import gc

import cheap_imports  # noqa: F401

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)  # First, so that it runs last.
