"""Explains a job: what an error means, the root cause, stacks, the event log, and the status and timeline."""
