"""Decides who is in the job. It is pure: events and the time go in, and effects come out. Start at `peer`."""
