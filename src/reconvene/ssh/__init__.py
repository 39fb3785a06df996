"""Starts agents on a list of hosts over ssh, and merges their output."""
