"""A long training on many hosts under faults, and what watches it."""
