"""Decides what the coordinator proposes. Nothing here matters for safety. Start at `restart`."""
