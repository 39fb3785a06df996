"""Checks a `JobSpec` against one host, and turns it into what the agent there needs."""
