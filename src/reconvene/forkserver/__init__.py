"""Warm start: import the script's libraries once, then fork the workers.

All of this stays in every worker's memory, so it uses the standard library alone.
"""
