"""Keeps pickles from running a stranger's code. Those of peers are signed, and stored ones are verified."""
