"""A long training on many hosts under faults: the job, what its workers record, the faults, and the checks."""
