"""Checks that a job could run: on each node before it forms, and then by workers of a job of their own."""
