"""Distributed tests under pytest. The plugin loads by itself; these are the names that tests import."""

from reconvene.launching.faults import delay, freeze, kill
from reconvene.testing.each_rank import on_each_rank

__all__ = ["delay", "freeze", "kill", "on_each_rank"]
