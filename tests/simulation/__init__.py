"""The production membership code under a simulated clock and network, replayed from a seed."""
