"""Named operations among the ranks of a process set: matching them, and carrying them out."""
