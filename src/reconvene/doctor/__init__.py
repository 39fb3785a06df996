"""Checks that a job could run: on each node before it forms, and then in the workers of a job."""
